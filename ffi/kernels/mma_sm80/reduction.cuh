// The end of a pass of the mma kernel: it reduces over the warps, then over the cluster, and runs the
// epilogue.
//
// A partial is 32 floats: a tile's 16 weight rows for a pair of m. They lie in shared memory as
// [tile][pair][warp along K]. Lane g,t writes the float4 at g ^ 2t in the partial of pair t, so that neither
// this nor reading a whole partial has a bank conflict. Eight threads take a partial at a time, each with a
// lane's float4: two weight rows for two m. A thread's partials all have the same pair of m.
#pragma once

#include "kernels/mma_sm80/operands.cuh"
#include "kernels/ptx/cluster_sm90.cuh"

namespace nvfp4::mma {

// Adds a thread's values over `count` consecutive partials, a power of two up to kMost.
template <int kMost>
__device__ __forceinline__ float4 add_partials(uint32_t first, int count) {
  if constexpr (kMost == 1) {
    return shared_at<float4>(first);
  } else {
    if (count < kMost) return add_partials<kMost / 2>(first, count);
    constexpr int kHalf = kMost / 2;
    return add_partials<kHalf>(first, kHalf) + add_partials<kHalf>(first + kHalf * kPartialBytes, kHalf);
  }
}

template <class C>
class Reduction {
  static constexpr float kUnit = Unpack<typename XChunk<C>::Element>::kUnit;

 public:
  __device__ Reduction(const Parameters& p, uint32_t shared) : p_(p), shared_(shared) {}

  __device__ __forceinline__ void set_up_cluster() const {
    if (!splits_k()) return;
    if (thread_index() == 0) barrier_init(shared_ + p_.barrier, 1), fence_barrier_init();
    cluster_arrive();
  }

  // Issues the loads of the epilogue's operands. Only a bias is waited for here.
  __device__ __forceinline__ void load_operands(const Pass& pass) {
#pragma unroll 1
    for (uint32_t i = thread_index(); i < pass.n_size; i += 32 * p_.warps) {
      const Weight& weight = p_.weight<C>(i);
      const int n = min(int(p_.column_of<C>(pass.n_begin + i)), weight.n - 1);
      const int64_t index = int64_t{pass.m.group} * weight.group_rows + n;
      const uint32_t column = shared_ + p_.columns + i * sizeof(ColumnOperands);
      if (C::kAligned && !weight.epilogue.bias.data) {
        copy_async<4>(column, weight.epilogue.row_scales + index, true);
        shared_at<ColumnOperands>(column).bias = 0;
      } else {
        shared_at<ColumnOperands>(column) =
            ColumnLoad<C::kAligned>(weight.epilogue, index, true).get(weight.epilogue);
      }
    }
    if (kHoldsResidual && p_.residual.data && first_partial() < partials_of(pass))
      residual_ = load_residual(place_of(pass, first_partial()));
  }

  __device__ __forceinline__ void run(const Pass& pass) const {
    const uint32_t partials = partials_of(pass);
    if (splits_k()) exchange(partials);
    uint32_t partial = first_partial();
    if (partial >= partials) return;
    const float2 unit = units(m_pair_of(partial));
#pragma unroll 1
    do {
      store(pass, partial, unit,
            splits_k() ? add_partials<2>(received(partial & ~1), 2) : block_sum(partial));
    } while ((partial += 4 * p_.warps << splits_k()) < partials);
  }

 private:
  // A thread holds the residual of its first partial, so that no load ends a small product.
  static constexpr bool kHoldsResidual = C::kFused && !C::kGathers &&
                                         std::is_same_v<typename C::X, __nv_bfloat16> &&
                                         (C::kOnePass || C::kFragments == 2);

  // Where this thread's values of a partial go: two m, in two columns or, if gated, in one.
  struct Place {
    uint32_t weight_row;  // In the pass.
    uint64_t offset;      // In y.
    int counts[2];        // How many m exist in each column, or less than none, or more than two.
  };

  __device__ bool splits_k() const { return !p_.is_grouped<C>() && p_.splits_k; }
  __device__ uint32_t first_partial() const {
    return splits_k() ? thread_index() / 8 * 2 + blockIdx.x % 2 : thread_index() / 8;
  }
  __device__ uint32_t partials_of(const Pass& pass) const { return pass.n_size / kTileN << p_.m_pairs_log2; }
  __device__ uint32_t m_pair_of(uint32_t partial) const { return partial & p_.tile_m / 2 - 1; }

  __device__ uint32_t received(uint32_t partial) const {
    return shared_ + p_.block_partials + partial * kPartialBytes + threadIdx.x % 8 * 16;
  }
  __device__ uint32_t received_squares(uint32_t m_pair) const {
    return shared_ + p_.squares + p_.tile_m * p_.k_warps * 4 + m_pair * 16;
  }
  __device__ uint32_t warp_squares(uint32_t m_pair) const {
    return shared_ + p_.squares + m_pair * p_.k_warps * 8;
  }
  __device__ __forceinline__ float4 block_sum(uint32_t partial) const {
    return add_partials<16>(shared_ + p_.warp_partials + partial * p_.m_pair_bytes + threadIdx.x % 8 * 16,
                            p_.k_warps);
  }

  // Eight threads add `count` sums of squares, up to 16, and each gets the result.
  static __device__ __forceinline__ float2 add_squares(uint32_t first, uint32_t count) {
    const uint32_t own = threadIdx.x % 8, lanes = 0xFFu << (threadIdx.x & 24);
    auto load = [&](uint32_t i) { return i < count ? shared_at<float2>(first + i * 8) : float2{}; };
    float2 sum = load(own) + load(own + 8);
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
      sum = sum + float2{__shfl_xor_sync(lanes, sum.x, distance), __shfl_xor_sync(lanes, sum.y, distance)};
    return sum;
  }

  // What the sums of a pair of m are multiplied by, before the epilogue.
  __device__ __forceinline__ float2 units(uint32_t m_pair) const {
    if (!p_.has<C>(kNorm)) return {kUnit, kUnit};
    const float2 squares = add_squares(splits_k() ? received_squares(m_pair) : warp_squares(m_pair),
                                       splits_k() ? 2 : p_.k_warps);
    auto unit = [&](float sum) { return kUnit * rsqrtf(fmaf(sum, p_.per_k, p_.norm_epsilon)); };
    return {unit(squares.x), unit(squares.y)};
  }

  // Split-K reduce-scatter across the cluster: both blocks write partial i to block i % 2. Both get all the
  // sums of squares.
  __device__ __forceinline__ void exchange(uint32_t partials) const {
    const uint32_t barrier = shared_ + p_.barrier, rank = blockIdx.x % 2, first = thread_index() / 8;
    const uint32_t m_pairs = p_.has<C>(kNorm) ? p_.tile_m / 2 : 0;
    auto send = [&](uint32_t to, uint32_t owner, float2 sums) {
      store_async(map_to_rank(to, owner), sums, map_to_rank(barrier, owner));
    };
    cluster_wait();
#pragma unroll 1
    for (uint32_t partial = first; partial < partials; partial += 4 * p_.warps) {
      const float4 sums = block_sum(partial);
      const uint32_t to = received(partial - partial % 2 + rank);
      send(to, partial % 2, {sums.x, sums.y}), send(to + 8, partial % 2, {sums.z, sums.w});
    }
#pragma unroll 1
    for (uint32_t m_pair = 4 * p_.warps - 1 - first; m_pair < m_pairs; m_pair += 4 * p_.warps) {
      const float2 squares = add_squares(warp_squares(m_pair), p_.k_warps);
      if (threadIdx.x % 8 < 2) send(received_squares(m_pair) + rank * 8, threadIdx.x % 2, squares);
    }
    if (thread_index() == 0)
      barrier_expect(barrier, (partials + 1 - rank) / 2 * 2 * kPartialBytes + m_pairs * 16);
    barrier_wait<Scope::kCluster>(barrier, 0);
  }

  __device__ __forceinline__ Place place_of(const Pass& pass, uint32_t partial) const {
    const uint32_t m = 2 * m_pair_of(partial), pitch = p_.result<C>().weight.n;
    const uint32_t weight_row = (partial >> p_.m_pairs_log2) * kTileN + (threadIdx.x % 8 ^ m % 8) * 2;
    const uint32_t n = p_.column_of<C>(pass.n_begin + weight_row);
    const int count = weight_row < pass.n_size ? pass.m.size - int(m) : 0;
    return {weight_row,
            uint64_t{pass.m.begin + m} * pitch + n,
            {n < pitch ? count : 0, n + 1 < pitch && !p_.has<C>(kGated) ? count : 0}};
  }

  // The bits of the residual, in the order of a float4 of sums.
  __device__ __forceinline__ uint4 load_residual(const Place& place) const {
    auto load_all = [&](auto* data) {
      using Bits = std::decay_t<decltype(*data)>;
      auto load = [&](int column, int m) -> uint32_t {
        const Bits* const from = data + place.offset + m * p_.results[0].weight.n + column;
        return place.counts[column] > m ? load_global<Bits, C::kAligned>(from) : 0;
      };
      return uint4{load(0, 0), load(0, 1), load(1, 0), load(1, 1)};
    };
    return p_.residual.type == DType::kF32 ? load_all(static_cast<const uint32_t*>(p_.residual.data))
                                           : load_all(static_cast<const uint16_t*>(p_.residual.data));
  }
  __device__ __forceinline__ float4 residual_of(uint4 bits) const {
    auto value = [&](uint32_t one) { return float_of(p_.residual.type, one); };
    return {value(bits.x), value(bits.y), value(bits.z), value(bits.w)};
  }

  __device__ __forceinline__ void store(const Pass& pass, uint32_t partial, float2 unit, float4 sums) const {
    const Place place = place_of(pass, partial);
    const float4 both = shared_at<float4>(shared_ + p_.columns + place.weight_row * sizeof(ColumnOperands));
    const ColumnOperands first = {both.x, both.y}, second = {both.z, both.w};
    sums = {first.apply(sums.x * unit.x), first.apply(sums.y * unit.y), second.apply(sums.z * unit.x),
            second.apply(sums.w * unit.y)};
    if (p_.has<C>(kGated)) {
      sums.x = __fmul_rn(activate(p_.activation, sums.x), sums.z);
      sums.y = __fmul_rn(activate(p_.activation, sums.y), sums.w);
    }
    if (C::kFused && p_.residual.data)
      sums =
          sums + residual_of(kHoldsResidual && partial == first_partial() ? residual_ : load_residual(place));
    const Weight& weight = p_.result<C>().weight;
    store_results<C::kAligned>(weight.epilogue, place.offset, weight.n, place.counts[0], sums.x, sums.y);
    store_results<C::kAligned>(weight.epilogue, place.offset + 1, weight.n, place.counts[1], sums.z, sums.w);
  }

  const Parameters& p_;
  const uint32_t shared_;
  uint4 residual_;
};

}  // namespace nvfp4::mma
