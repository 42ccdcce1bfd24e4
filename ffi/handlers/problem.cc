#include "handlers/problem.h"

#include <algorithm>

namespace nvfp4 {
namespace {

struct WeightNames {
  const char *codes, *block_scales, *row_scales, *bias;
};
constexpr WeightNames kFurtherWeights[] = {{"codes_1", "block_scales_1", "row_scales_1", "bias_1"},
                                           {"codes_2", "block_scales_2", "row_scales_2", "bias_2"}};

// In the order of Form's bits.
constexpr const char* kFormNames[] = {"a norm",   "several weights", "a gated activation", "a residual",
                                      "a gather", "a weighted sum",  "a gain's offset"};

ffi::Error parse_x(const Buffer& x, OptionalOperands* optional, MatmulProblem* p) {
  p->x_is_split = x.dimensions().size() == 3;
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, p->x_is_split ? 3 : 2));
  const int64_t rows = p->m = x.dimensions().front();
  p->k = x.dimensions().back();
  p->x = x.untyped_data();
  if (const auto gather = optional->take("gather")) {
    p->m = gather->element_count();
    NVFP4_RETURN_IF_ERROR(check_rank("gather", *gather, 1));
    NVFP4_RETURN_IF_ERROR(check_buffer("gather", *gather, ffi::S32, {p->m}));
    p->fusion.forms |= kGather;
    p->fusion.gather = data<int32_t>(*gather);
  }
  p->fusion.x_rows = std::min<int64_t>(rows, INT32_MAX);
  if (!p->x_is_split) return check_float_buffer("x", x, {rows, p->k}, &p->x_type);
  p->x_type = DType::kF32;
  return check_buffer("x", x, ffi::BF16, {rows, 2, p->k});
}

ffi::Error parse_groups(int64_t groups, OptionalOperands* optional, MatmulProblem* p) {
  if (groups > INT32_MAX) return invalid_argument("a stack must have fewer than 2^31 matrices");
  p->groups = static_cast<int>(groups);
  if (const auto sizes = optional->take("group_sizes")) {
    p->group_sizes = data<int32_t>(*sizes);
    return check_buffer("group_sizes", *sizes, ffi::S32, {groups});
  }
  return p->m % groups ? invalid_argument("equal groups must divide M") : ffi::Error::Success();
}

// Adds a weight to the problem's. Its result comes later.
ffi::Error parse_weight(const Buffer& codes, const Buffer& block_scales, const Buffer& scale_bits,
                        const char* bias, OptionalOperands* optional, MatmulProblem* p) {
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, p->groups ? 3 : 2));
  const int64_t n = codes.dimensions()[p->groups ? 1 : 0];
  if (n > INT32_MAX) return invalid_argument("a weight must have fewer than 2^31 rows");
  const Dimensions rows = p->groups ? Dimensions{p->groups, n} : Dimensions{n};
  NVFP4_RETURN_IF_ERROR(check_weight(codes, block_scales, scale_bits, rows, p->k));
  Weight& w = p->fusion.weights[p->fusion.weight_count++];
  w.codes = data<uint8_t>(codes);
  w.block_scales = data<uint8_t>(block_scales);
  w.epilogue.row_scales = data<float>(scale_bits);
  w.n = w.group_rows = n;
  return optional->take_floats(bias, rows, &w.epilogue.bias);
}

ffi::Error parse_further_weights(OptionalOperands* optional, MatmulProblem* p) {
  for (const WeightNames& names : kFurtherWeights) {
    const auto codes = optional->take(names.codes);
    if (!codes) break;
    const auto block_scales = optional->take(names.block_scales),
               row_scales = optional->take(names.row_scales);
    if (!block_scales || !row_scales) return invalid_argument(std::string(names.codes) + " lacks its scales");
    NVFP4_RETURN_IF_ERROR(parse_weight(*codes, *block_scales, *row_scales, names.bias, optional, p));
    p->fusion.forms |= kSeveralResults;
  }
  return ffi::Error::Success();
}

// Makes gate and up the problem's two weights. One weight is cut into its halves.
ffi::Error parse_gated(int32_t activation, MatmulProblem* p) {
  if (activation < int(Activation::kSilu) || activation > int(Activation::kGeluTanh))
    return invalid_argument("activation must be 1, 2 or 3");
  Fusion& f = p->fusion;
  f.forms = (f.forms & ~kSeveralResults) | kGated;
  f.activation = Activation(activation);
  Weight &gate = f.weights[0], &up = f.weights[1];
  if (f.weight_count == 1 && gate.n % 2 == 0) {
    const int64_t n = gate.n /= 2;
    f.weight_count = 2;
    up = gate;
    up.codes += n * (p->k / 2);
    up.block_scales += n * ceil_div(p->k, 16);
    up.epilogue.row_scales += n;
    OptionalOperand& bias = up.epilogue.bias;
    if (bias.data) bias.data = static_cast<const char*>(bias.data) + n * size_of(bias.type);
  }
  if (f.weight_count == 2 && gate.n == up.n) return ffi::Error::Success();
  return invalid_argument("a gated product takes two weights with one N, or one weight with an even N");
}

ffi::Error parse_combine(const Buffer& positions, OptionalOperands* optional, const Buffer& y,
                         MatmulProblem* p) {
  const auto weights = optional->take("combine_weights");
  if (!weights) return invalid_argument("combine_positions needs combine_weights");
  NVFP4_RETURN_IF_ERROR(check_rank("combine_positions", positions, 2));
  if (positions.element_count() > INT32_MAX) return invalid_argument("a sum must have fewer than 2^31 terms");
  const int64_t tokens = positions.dimensions()[0], terms = positions.dimensions()[1],
                n = p->fusion.weights[0].n;
  NVFP4_RETURN_IF_ERROR(check_buffer("combine_positions", positions, ffi::S32, {tokens, terms}));
  NVFP4_RETURN_IF_ERROR(check_buffer("combine_weights", *weights, ffi::F32, {tokens, terms}));
  p->fusion.forms |= kCombine;
  Combine& c = p->fusion.combine;
  c.positions = data<int32_t>(positions);
  c.weights = data<float>(*weights);
  c.tokens = tokens, c.terms = terms;
  c.y = y.untyped_data();
  NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", y, {tokens, n}, &c.y_type));
  return optional->take_floats("residual", {tokens, n}, &c.residual);
}

// Gives each weight its y, and parses what is added to a single result.
ffi::Error parse_results(ffi::RemainingRets results, OptionalOperands* optional, MatmulProblem* p) {
  Fusion& f = p->fusion;
  const auto positions = f.results() == 1 ? optional->take("combine_positions") : std::nullopt;
  const size_t first = positions.has_value();
  if (results.size() != first + f.results())
    return invalid_argument("the call must have " + std::to_string(first + f.results()) + " results");
  for (size_t i = 0; i < results.size(); ++i) {
    if (results.get<Buffer>(i).has_error()) return invalid_argument("a result must be a buffer");
  }
  const auto result = [&](size_t i) -> Buffer { return **results.get<Buffer>(i); };
  for (int i = 0; i < f.weight_count; ++i) {
    const Buffer y = result(first + (f.forms & kGated ? 0 : i));
    Epilogue& epilogue = f.weights[i].epilogue;
    epilogue.y = y.untyped_data();
    NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", y, {p->m, f.weights[i].n}, &epilogue.y_type));
  }
  if (positions) {
    NVFP4_RETURN_IF_ERROR(check_buffer("the scratch", result(1), ffi::F32, {p->m, f.weights[0].n}));
    return parse_combine(*positions, optional, result(0), p);
  }
  if (f.results() == 1)
    NVFP4_RETURN_IF_ERROR(optional->take_floats("residual", {p->m, f.weights[0].n}, &f.residual));
  if (f.residual.data) f.forms |= kResidual;
  return ffi::Error::Success();
}

}  // namespace

ffi::Error parse_matmul(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                        const Buffer& scale_bits, OptionalOperands optional, ffi::RemainingRets results,
                        const ffi::Dictionary& attributes, Forms fusable, MatmulProblem* problem) {
  MatmulProblem& p = *problem = {};
  Fusion& f = p.fusion;
  NVFP4_RETURN_IF_ERROR(parse_x(x, &optional, problem));
  if (codes.dimensions().size() == 3) {
    NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, 3));
    NVFP4_RETURN_IF_ERROR(parse_groups(codes.dimensions()[0], &optional, problem));
  } else if (f.gather) {
    return invalid_argument("a gather needs a stack of weights");
  }
  NVFP4_RETURN_IF_ERROR(parse_weight(codes, block_scales, scale_bits, "bias", &optional, problem));
  NVFP4_RETURN_IF_ERROR(parse_further_weights(&optional, problem));
  if (const auto activation = find_integer(attributes, "activation"))
    NVFP4_RETURN_IF_ERROR(parse_gated(*activation, problem));
  if (const auto epsilon = find_attribute<float>(attributes, "norm_epsilon")) {
    f.forms |= kNorm;
    f.norm_epsilon = *epsilon;
    NVFP4_RETURN_IF_ERROR(optional.take_floats("norm_gain", {p.k}, &f.norm_gain));
    if (f.norm_gain.data) f.norm_offset = find_attribute<float>(attributes, "norm_offset").value_or(0);
    if (f.norm_offset != 0) f.forms |= kNormOffset;
  }
  NVFP4_RETURN_IF_ERROR(parse_results(results, &optional, problem));
  if (f.forms & kCombine && !p.groups) return invalid_argument("a weighted sum needs a stack of weights");
  if (const Forms refused = f.forms & ~fusable)
    return invalid_argument(std::string("this kernel does not fuse ") + kFormNames[__builtin_ctz(refused)]);

  const Weight& first = f.weights[0];
  p.n = first.n, p.codes = first.codes, p.block_scales = first.block_scales, p.epilogue = first.epilogue;
  return optional.check_all_taken();
}

ffi::Error parse_transposed(const Buffer& dy, const Buffer& codes, const Buffer& block_scales,
                            const Buffer& scale_bits, OptionalOperands optional, const Buffer& dx,
                            MatmulProblem* problem) {
  MatmulProblem& p = *problem = {};
  const bool is_stack = codes.dimensions().size() == 3;
  NVFP4_RETURN_IF_ERROR(check_rank("dy", dy, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, is_stack ? 3 : 2));
  p.m = dy.dimensions()[0], p.n = dy.dimensions()[1], p.k = 2 * codes.dimensions().back();
  if (is_stack) NVFP4_RETURN_IF_ERROR(parse_groups(codes.dimensions()[0], &optional, problem));
  const Dimensions rows = is_stack ? Dimensions{p.groups, p.n} : Dimensions{p.n};
  NVFP4_RETURN_IF_ERROR(check_weight(codes, block_scales, scale_bits, rows, p.k));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("dy", dy, {p.m, p.n}, &p.x_type));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", dx, {p.m, p.k}, &p.epilogue.y_type));
  p.x = dy.untyped_data(), p.epilogue.y = dx.untyped_data();
  p.codes = data<uint8_t>(codes), p.block_scales = data<uint8_t>(block_scales);
  p.epilogue.row_scales = data<float>(scale_bits);
  return optional.check_all_taken();
}

}  // namespace nvfp4
