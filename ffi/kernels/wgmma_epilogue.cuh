// From the wgmma kernel's sums to y, through the cluster's shared memory where K is split.
//
// A fragment is a lane's four sums for eight tokens: rows 2g and 2g + 1 of its warp, and tokens 2t and
// 2t + 1.
#pragma once

#include <type_traits>

#include "kernels/cluster_sm90.cuh"
#include "kernels/epilogue.cuh"
#include "kernels/ptx_sm80.cuh"
#include "kernels/ptx_sm90.cuh"
#include "kernels/unpack.cuh"
#include "kernels/wgmma_schedule.cuh"

namespace nvfp4::wgmma {

constexpr int kFragmentBytes = 32 * sizeof(float4);

// Writes fragments. The eight lanes that share a token write a whole 32-byte sector together.
template <class T>
class Writer {
 public:
  // `warp` is whose rows these are.
  __device__ Writer(const Parameters& p, Tile tile, int warp)
      : p_(p),
        tokens_(tile.tokens),
        column_(tile.first_row + warp * 16 + threadIdx.x % 32 / 4 * 2),
        loads_{{p.problem, tokens_.group, column_}, {p.problem, tokens_.group, column_ + 1}} {}

  // Calls source(i) for i = first, first + stride, ... below `end`, and writes the fragments that it returns.
  template <int kUnroll, class Source>
  __device__ __forceinline__ void write(int first, int stride, int end, Source source) const {
    const MatmulProblem& problem = p_.problem;
    const uint32_t n = problem.n, t = threadIdx.x % 4;
    if (column_ >= n) return;
    const Affine even = loads_[0].get(problem), odd = loads_[1].get(problem);
    constexpr float kUnit = Unpack<T>::kUnit;
    constexpr DType kType = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;
    const uint64_t origin = uint64_t(tokens_.first) * n + column_;

    if (p_.terms == 1 && problem.y_type == kType && n % 2 == 0) {
      uint32_t* const y = static_cast<uint32_t*>(problem.y) + origin / 2 + uint64_t{t} * n;
      const int count = tokens_.count - 2 * t;
      auto store = [&](int token, float left, float right) {
        if (token < count)
          y[uint64_t{n / 2} * token] = round_pair(kType, even(left * kUnit), odd(right * kUnit));
      };
#pragma unroll kUnroll
      for (int i = first; i < end; i += stride) {
        const float4 v = source(i);
        store(8 * i, v.x, v.z), store(8 * i + 1, v.y, v.w);
      }
      return;
    }
    const int columns = n - column_;
    auto store = [&](int token, float left, float right) {
      store_results(problem, origin + uint64_t(token) * n, 1, token < tokens_.count ? columns : 0,
                    even(left * kUnit), odd(right * kUnit));
    };
#pragma unroll kUnroll
    for (int i = first; i < end; i += stride) {
      const float4 v = source(i);
      const bool summed = p_.terms == 2;
      store(summed ? 4 * i + t : 8 * i + 2 * t, summed ? v.x + v.y : v.x, summed ? v.z + v.w : v.z);
      if (!summed) store(8 * i + 2 * t + 1, v.y, v.w);
    }
  }

 private:
  const Parameters& p_;
  const TokenTile tokens_;
  const int column_;
  const AffineLoad loads_[2];
};

template <int kCount>
__device__ __forceinline__ float4 fragment(const float (&sums)[kCount], int i) {
  return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
}

// Adds the sums of warpgroups that took turns to those of the first, through the rings. Returns whether this
// is the first: the others are done.
template <class S>
__device__ __forceinline__ bool merge_turns(uint32_t ring, int warp, float (&sums)[S::kSums]) {
  constexpr int kFragments = S::kSums / 4;
  auto kept = [&](int warp, int i) -> float4& {
    return shared_at<float4>(ring + (warp * kFragments + i) * kFragmentBytes + threadIdx.x % 32 * 16);
  };
  named_barrier_wait(kRingsRead, S::kRingReaders);
  if (warp >= S::kRowWarps) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) kept(warp, i) = fragment(sums, i);
    named_barrier_arrive(kTurnsStored, 32 * S::kWarps);
    return false;
  }
  named_barrier_wait(kTurnsStored, 32 * S::kWarps);
#pragma unroll
  for (int turn = 1; turn < S::kTurns; ++turn) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 v = kept(warp + turn * S::kRowWarps, i);
      sums[4 * i] += v.x, sums[4 * i + 1] += v.y, sums[4 * i + 2] += v.z, sums[4 * i + 3] += v.w;
    }
  }
  fence_sums(sums);
  return true;
}

// With split K, warps form teams of `split`. A team's rows go to one block each, where the team's warps then
// share out that warp's fragments. Sums are added in the order of the blocks.
struct Team {
  int first, place;

  __device__ Team(const Parameters& p, int warp) : place(p.split > 1 ? uint32_t(warp) % p.split : 0) {
    first = warp - place;
  }

  // The warp whose rows this one writes. In the last team there may be none such.
  __device__ int source(const Parameters& p) const { return p.split > 1 ? first + rank() : first; }
};

// The rings become the inbox, [team][sending block][fragment], once no block reads its own any more.
template <class T, class S>
__device__ __forceinline__ void exchange_and_write(const Parameters& p, Tile tile, Team team,
                                                   const Writer<T>& writer, uint32_t ring,
                                                   const float (&sums)[S::kSums]) {
  constexpr int kFragments = S::kSums / 4;
  const int split = p.split, fragments = ceil_div<uint32_t>(tile.tokens.count * p.terms, 8);
  const uint32_t inbox = ring + team.first * kFragments * kFragmentBytes + threadIdx.x % 32 * 16;
  const uint32_t barrier = inbox_barrier(ring), slot = inbox + rank() * kFragments * kFragmentBytes;
  cluster_arrive();
  if (S::kTurns == 1) named_barrier_wait(kRingsRead, S::kRingReaders);
  cluster_wait();
  if (team.place == rank()) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) shared_at<float4>(slot + i * kFragmentBytes) = fragment(sums, i);
  } else {
    const uint32_t to = in_block(slot, team.place), arrival = in_block(barrier, team.place);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (i < fragments) send(to + i * kFragmentBytes, fragment(sums, i), arrival);
    }
  }
  if (elected()) barrier_expect(barrier, team.place == rank() ? (split - 1) * fragments * kFragmentBytes : 0);
  named_barrier_wait(kOwnSumsStored, 32 * S::kRowWarps);  // Meanwhile the other blocks' sums travel.
  barrier_wait<Scope::kCluster>(barrier, 0);
  if (team.source(p) >= S::kRowWarps) return;

  auto term = [&](int from, int i) {
    return shared_at<float4>(inbox + (from * kFragments + i) * kFragmentBytes);
  };
  writer.template write<1>(team.place, min(split, S::kRowWarps - team.first), fragments, [&](int i) {
    float4 sum = term(0, i) + term(1, i);
#pragma unroll 1
    for (int from = 2; from < split; ++from) sum = sum + term(from, i);
    return sum;
  });
}

}  // namespace nvfp4::wgmma
