// Chooses the tiles of the FP8 kernel for Hopper, from a problem's sizes and never from its addresses.
#pragma once

#include "kernels/w8a16_sm90/w8a16_wgmma.h"
#include "plan/plan.h"

namespace nvfp4 {

W8A16Tiling w8a16_tiling(const W8A16Problem& problem, const Device& device);

}  // namespace nvfp4
