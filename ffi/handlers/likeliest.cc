#include "kernels/likeliest_sm90/likeliest.h"

#include "handlers/buffers.h"
#include "handlers/handler.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, Buffer logits, Buffer amounts, Buffer budgets, Result kept) {
  NVFP4_RETURN_IF_ERROR(check_rank("logits", logits, 2));
  const int64_t rows = logits.dimensions()[0], tokens = logits.dimensions()[1];
  LikeliestProblem p{};
  if (rows > p.kMaxRows || tokens > 1 << p.kIndexBits)
    return invalid_argument("likeliest takes at most 65,535 rows of 2^24 tokens");
  NVFP4_RETURN_IF_ERROR(check_buffer("logits", logits, ffi::F32, {rows, tokens}));
  NVFP4_RETURN_IF_ERROR(check_buffer("amounts", amounts, ffi::U32, {rows, tokens}));
  NVFP4_RETURN_IF_ERROR(check_buffer("budgets", budgets, ffi::U32, {rows}));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", *kept, ffi::PRED, {rows, tokens}));
  p.rows = rows, p.tokens = tokens;
  p.logits = data<float>(logits), p.amounts = data<uint32_t>(amounts), p.budgets = data<uint32_t>(budgets);
  p.kept = data<bool>(*kept);
  return cuda_status("likeliest", launch_likeliest(p, stream));
}

NVFP4_HANDLER(likeliest, run, bind_stream().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>(),
              load_likeliest);

}  // namespace
}  // namespace nvfp4
