// Runs any fused kernel from its bytecode, one value at a time, while the kernel itself is being compiled.
// It adds in that kernel's order, so both give the same bits. bytecode.py puts it after kernel.h, with one
// value to an item, and defines OPERATIONS as the cases of the switch below.
#pragma once

namespace fused {

union Register {
  float narrow;
  double wide;
  void* word;
};

// The code starts with this. Then come the passes over the block's values, each with a word for its start: one for
// each sum along a row, and one that stores.
struct Header {
  unsigned char width, items, has_rows, row_sums, sums, has_moments, folds, partial_access;
  unsigned char wide_sums, wide_row_sums, unused[2];  // a bit for each
};

struct Thread {
  Register registers[kRegisters];  // the first ones hold the sums along a row
  Sums<float> narrow_sums[kMostSums][kWidest];
  Sums<double> wide_sums[kMostSums][kWidest];
  Moments<float> moments[kWidest];
};

// One of a thread's sums, as store_partial reads it.
struct Totals {
  const Thread* of;
  const Header* header;
  int sum;

  FUNCTION double total(int power, int v) const {
    if (header->has_moments) return of->moments[v].total(power, 0);
    return header->wide_sums >> sum & 1 ? of->wide_sums[sum][v].total(0, 0) : of->narrow_sums[sum][v].total(0, 0);
  }
};

template <class T>
FUNCTION T (&alone(T& value))[1] { return reinterpret_cast<T(&)[1]>(value); }

// An instruction has 8 bits for its operation, and 6 for each of four numbers, which mostly name registers.
FUNCTION void evaluate(const Params& p, int at, const Item& item, int v, Thread& self) {
  for (;;) {
    const unsigned word = p.code[at++], k = word >> 26;
    Register &to = self.registers[word >> 8 & 63], &a = self.registers[word >> 14 & 63], &b = self.registers[word >> 20 & 63];
    switch (word & 255) { OPERATIONS }
  }
}

template <class T>
FUNCTION void add_lanes_of(const Params& p, Thread (&threads)[kCopies], int index, T Register::*member) {
  T sum[kCopies];
  EACH_THREAD sum[me] = threads[me].registers[index].*member;
  add_lanes(p, sum);
  EACH_THREAD threads[me].registers[index].*member = sum[me];
}

FUNCTION void run(const Params& p, unsigned block) {
  const Header& header = *reinterpret_cast<const Header*>(p.code);
  Thread threads[kCopies];
  Walk walks[kCopies];
  ONE_BY_ONE for (int pass = 0; pass <= header.row_sums; ++pass) {
    EACH_THREAD {
      Walk& walk = walks[me];
      if (pass < header.row_sums) threads[me].registers[pass].wide = 0;
      if (header.sums) walk.start(p, block, thread, header.folds);
      ONE_BY_ONE for (bool is_first = true; header.sums ? walk.depth < walk.end : is_first; is_first = false) {
        ONE_BY_ONE for (int u = 0; u < header.items; ++u) {
          Item item;
          header.sums ? walk.place(p, item, u) : header.has_rows ? item.in_row(p, block, thread, u) : item.anywhere(p, block, thread, u, header.items);
          item.at[0] *= header.width;
          ONE_BY_ONE for (int v = 0; v < header.width; ++v, ++item.at[0]) evaluate(p, p.code[sizeof(Header) / 4 + pass], item, v, threads[me]);
        }
        if (header.sums) walk.depth += header.items * walk.rows;
      }
    }
    if (pass == header.row_sums) break;
    header.wide_row_sums >> pass & 1 ? add_lanes_of(p, threads, pass, &Register::wide) : add_lanes_of(p, threads, pass, &Register::narrow);
  }
  SHARED double shared[kThreads * kWidest];
  ONE_BY_ONE for (int output = 0; output < header.sums + header.has_moments; ++output) {
    Totals totals[kCopies];
    EACH_THREAD totals[me] = {&threads[me], &header, output};
    store_partial(p, walks, totals, header.width, output, p.data[header.partial_access], output, shared);
  }
}

}  // namespace fused
