// Any convolution on any GPU, as the matrix product of correlation.h, without tensor cores.
// Tiling: a thread keeps 2 rows of the output by 4 or 32 channels. The block stages 128 steps of the sum in
//   shared memory, and threads gather the source through L1. With few rows, the sum is split over the spare
//   threads and over blocks, and the parts are added in a fixed order.
// Bound: fused multiply-adds on wide layers; the gather's index arithmetic on narrow ones.
// Limits: none. An input gradient takes one launch for each phase of the stride.
#include <algorithm>

#include "common/cuda_check.h"
#include "common/element.h"
#include "conv/correlation.h"
#include "conv/general.h"

namespace repro {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 2;
constexpr int kNarrow = 4, kWide = 32;  // channels in a tile
constexpr int kBlocksPerMultiprocessor = 8;

// A correlation as output = patches * factor, whichever of its operands is the output, and its tiling.
struct Product {
  Source source;
  Operand output, factor;
  const void* bias;
  int64_t groups, channels;
  int64_t rows, depth;  // lengths of the output's axis and of the summed one
  int64_t row_tiles, channel_tiles;
  int64_t splits, split_depth;
  int width;  // channels in a tile
  int lanes;  // threads with rows of their own; the block holds kThreads / lanes slices of the sum

  REPRO_HD int64_t tiles() const { return groups * row_tiles * channel_tiles; }
  REPRO_HD int64_t outputs() const { return groups * channels * rows; }
};

Product product(const ConvParams& params, const Device& device, int64_t index) {
  const Correlation c = correlation(params, index);
  const bool writes_weight = params.pass == ConvPass::kGradWeight;
  Product p{
      c.source,  writes_weight ? c.weight : c.result, writes_weight ? c.result : c.weight, c.bias, c.groups,
      c.channels};
  p.rows = p.output.axis.count();
  p.depth = p.factor.axis.count();
  p.width = p.channels > 2 * kNarrow ? kWide : kNarrow;
  p.lanes = 1;
  while (p.lanes < kThreads && p.lanes * kRows < p.rows) p.lanes *= 2;
  p.row_tiles = ceil_div(p.rows, p.lanes * kRows);
  p.channel_tiles = ceil_div(p.channels, p.width);

  // Splitting stops once the GPU is full, which also keeps the workspace to a few tiles a multiprocessor.
  const int64_t blocks = int64_t{device.multiprocessors} * kBlocksPerMultiprocessor;
  const int64_t wanted = correlation_count(params) > 1 ? 1 : blocks / std::max<int64_t>(p.tiles(), 1);
  p.split_depth = round_up(ceil_div(p.depth + 1, std::max<int64_t>(wanted, 1)), kThreads);
  p.splits = std::max<int64_t>(ceil_div(p.depth, p.split_depth), 1);
  return p;
}

template <class T>
__device__ void store(const Product& p, int64_t group, int64_t channel, int64_t offset, Accumulator<T> sum) {
  if (p.bias) sum += widen(static_cast<const T*>(p.bias)[group * p.channels + channel]);
  p.output.channel<T>(group, channel)[offset] = round_to<T>(sum);
}

struct Tile {
  int64_t group, first_channel, first_row, split;
  int channels;

  __device__ Tile(const Product& p, int64_t index) {
    first_channel = index % p.channel_tiles * p.width;
    index /= p.channel_tiles;
    first_row = index % p.row_tiles * p.lanes * kRows;
    index /= p.row_tiles;
    group = index % p.groups;
    split = index / p.groups;
    channels = static_cast<int>(min(int64_t{p.width}, p.channels - first_channel));
  }
};

// One line for each thread. It holds a step of the sum, and at the end the thread's sums for one row.
template <class T, int kWidth>
struct Stage {
  alignas(16)
      Accumulator<T> values[kThreads][kWidth + 16 / sizeof(Accumulator<T>)];  // padded against conflicts
  Point points[kThreads];
};

// Returns whether the staged values are all finite.
template <class T, int kWidth>
__device__ bool stage_step(const Product& p, const Tile& tile, int64_t step, Stage<T, kWidth>& stage) {
  const Point point = stage.points[threadIdx.x] = p.factor.axis[step];
  const T* factor = p.factor.channel<T>(tile.group, tile.first_channel) + point.offset;
  bool finite = true;
#pragma unroll 8
  for (int channel = 0; channel < kWidth; ++channel) {
    const Accumulator<T> value =
        channel < tile.channels ? widen(factor[channel * p.factor.channel_stride]) : 0;
    stage.values[threadIdx.x][channel] = value;
    finite &= isfinite(value);
  }
  return finite;
}

// Adds up the slices of the staged sums, with neighbouring threads on neighbouring elements of the output.
template <class T, int kWidth>
__device__ void write_rows(const Product& p, const Tile& tile, int64_t first_row,
                           const Stage<T, kWidth>& stage, Accumulator<T>* parts) {
  const bool channels_last = p.output.channel_stride == 1;
  const int lane_bits = __ffs(p.lanes) - 1;
  for (int i = threadIdx.x; i < p.lanes * kWidth; i += kThreads) {
    const int lane = channels_last ? i / kWidth : i & (p.lanes - 1);
    const int within = channels_last ? i % kWidth : i >> lane_bits;
    if (within >= tile.channels || first_row + lane >= p.rows) continue;
    Accumulator<T> sum = 0;
#pragma unroll 1
    for (int line = lane; line < kThreads; line += p.lanes) sum += stage.values[line][within];
    const int64_t channel = tile.first_channel + within;
    if (p.splits == 1) {
      store<T>(p, tile.group, channel, stage.points[lane].offset, sum);
    } else {
      parts[tile.split * p.outputs() + (tile.group * p.channels + channel) * p.rows + first_row + lane] = sum;
    }
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) multiply(const Product p, Accumulator<T>* parts) {
  __shared__ Stage<T, kWidth> stage;
  const int lane = threadIdx.x % p.lanes, slice = threadIdx.x / p.lanes, slices = kThreads / p.lanes;

  for (int64_t index = blockIdx.x; index < p.tiles() * p.splits; index += gridDim.x) {
    const Tile tile(p, index);
    const T* source = static_cast<const T*>(p.source.data) + tile.group * p.source.group_stride;
    Point rows[kRows];  // past the end they repeat the last one, and are not written
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      rows[r] = p.output.axis[min(tile.first_row + r * p.lanes + lane, p.rows - 1)];

    Accumulator<T> sums[kRows][kWidth] = {};
    const int64_t end = min(p.depth, (tile.split + 1) * p.split_depth);
    for (int64_t first = tile.split * p.split_depth; first < end; first += kThreads) {
      const int steps = static_cast<int>(min(int64_t{kThreads}, end - first));
      const bool finite =
          __syncthreads_and(threadIdx.x >= steps || stage_step(p, tile, first + threadIdx.x, stage));
      // A term outside the source counts as zero, unless zero times the factor would make a NaN.
      const auto add_step = [&](int step, bool skip_outside) {
        const Point point = stage.points[step];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const bool inside = p.source.holds(rows[r], point);
          if (skip_outside && !inside) continue;
          const auto value = widen(inside ? source[rows[r].source + point.source] : T{});
#pragma unroll
          for (int channel = 0; channel < kWidth; ++channel)
            sums[r][channel] += value * stage.values[step][channel];
        }
      };
      if (finite) {
#pragma unroll 4
        for (int step = slice; step < steps; step += slices) add_step(step, false);
      } else {
#pragma unroll 1
        for (int step = slice; step < steps; step += slices) add_step(step, true);
      }
      __syncthreads();
    }

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      stage.points[threadIdx.x].offset = rows[r].offset;
#pragma unroll
      for (int channel = 0; channel < kWidth; ++channel)
        stage.values[threadIdx.x][channel] = sums[r][channel];
      __syncthreads();
      write_rows(p, tile, tile.first_row + r * p.lanes, stage, parts);
      __syncthreads();
    }
  }
}

template <class T>
__global__ void add_parts(const Product p, const Accumulator<T>* parts) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= p.outputs()) return;
  Accumulator<T> sum = 0;
  for (int64_t split = 0; split < p.splits; ++split) sum += parts[split * p.outputs() + index];
  const int64_t channel = index / p.rows;
  store<T>(p, channel / p.channels, channel % p.channels, p.output.axis[index % p.rows].offset, sum);
}

template <class T>
void launch_product(const Product& p, void* workspace, Stream stream) {
  auto* parts = static_cast<Accumulator<T>*>(workspace);
  const auto kernel = p.width == kWide ? multiply<T, kWide> : multiply<T, kNarrow>;
  const int64_t blocks = std::min<int64_t>(p.tiles() * p.splits, std::numeric_limits<int32_t>::max());
  kernel<<<narrow(blocks, "the grid"), kThreads, 0, stream>>>(p, parts);
  check_launch("the general convolution");
  if (p.splits == 1) return;
  add_parts<T><<<narrow(ceil_div(p.outputs(), kThreads), "the grid"), kThreads, 0, stream>>>(p, parts);
  check_launch("the general convolution's reduction");
}

Fit fit(const ConvParams& params, const Device& device) {
  if (correlation_count(params) != 1) return {};
  const Product p = product(params, device, 0);
  const int64_t part_bytes = p.outputs() * std::max(size_of(params.dtype), 4);
  return {nullptr, p.splits == 1 ? 0 : round_up(p.splits * part_bytes, 256)};
}

void launch(const ConvParams& params, const Device& device, void* workspace, Stream stream) {
  for (int64_t index = 0; index < correlation_count(params); ++index) {
    const Product p = product(params, device, index);
    if (p.outputs() == 0) continue;
    dispatch(params.dtype, [&](auto zero) { launch_product<decltype(zero)>(p, workspace, stream); });
  }
}

}  // namespace

const ConvKernel kConvGeneral{"general", Tier::kGeneral, fit, launch};

}  // namespace repro
