#include "kernels/w8a16_sm90/w8a16_wgmma.h"

#include "handlers/w8a16.h"
#include "plan/w8a16.h"

namespace nvfp4 {
namespace {

// The attributes tile_m and split_k overrule the planner.
ffi::Error run(cudaStream_t stream, int32_t ordinal, Buffer x, Buffer values, Buffer scale_bits,
               ffi::RemainingArgs others, Result y, ffi::Dictionary attributes) {
  W8A16Problem p;
  Device device;
  NVFP4_RETURN_IF_ERROR(parse_w8a16(x, values, scale_bits, {others, attributes}, *y, &p));
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  W8A16Tiling tiling = w8a16_tiling(p, device);
  tiling.tile_m = find_integer(attributes, "tile_m").value_or(tiling.tile_m);
  tiling.split_k = find_integer(attributes, "split_k").value_or(tiling.split_k);
  if (!tiling.fits(p)) return invalid_argument("w8a16_wgmma has no such tiling for this product");

  // A CUDA graph keeps a node's cluster size when the addresses, and so the kernel, change.
  if (!w8a16_wgmma_can_address(p)) return cuda_status("w8a16", launch_w8a16(p, stream, tiling.split_k));
  return cuda_status("w8a16_wgmma", launch_w8a16_wgmma(p, tiling, device.sm_count, stream));
}

NVFP4_HANDLER(w8a16_wgmma, run, bind_w8a16(), load_w8a16_wgmma, load_w8a16);

}  // namespace
}  // namespace nvfp4
