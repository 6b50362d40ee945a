// The coefficients of cost.cpp. tools/fit_costs.py judges them against the times in tools/data/tilings.csv,
// and can fit them anew.
#pragma once

// clang-format off
#define REPRO_COEFFICIENTS(X) \
  X(overlap, 3.3) \
  X(handover, 150) \
  X(mma_slowdown, 1.6) \
  X(slot_round, 310) \
  X(pair_round, 290) \
  X(tf32_round, 1) \
  X(piece_round, 100) \
  X(prologue_round, 500) \
  X(slot_batch, 720) \
  X(pair_batch, 1500) \
  X(round_after_wait, 29) \
  X(ragged_lines, 1.6) \
  X(bytes_per_run, 34) \
  X(shared_per_slot_item, 0.85) \
  X(shared_per_pair_item, 0.66) \
  X(shared_per_line, 0.61) \
  X(box_producer, 1.3) \
  X(box_latency, 6900) \
  X(box_filling, 5.3) \
  X(box_bytes_per_slot, 24.5) \
  X(box_bytes_per_place, 2.2) \
  X(box_handover, 14) \
  X(wide_swizzle, 1.07) \
  X(l1_per_line, 13) \
  X(turn, 0.23) \
  X(single_stage, 0.7) \
  X(l2_bytes, 40) \
  X(exposed_shared, 0.064) \
  X(narrow_store, 4.7) \
  X(run_store, 8) \
  X(half_run_store, 4) \
  X(store_start, 92) \
  X(ragged_store, 6.4) \
  X(scattered_store, 1.25) \
  X(float_store, 1.5) \
  X(per_sum, 6.2) \
  X(per_spilled_sum, 13) \
  X(per_rolling_sum, 2.4) \
  X(shared_per_weight, 0.066) \
  X(bytes_per_weight, 4.8) \
  X(work_start, 810) \
  X(wrapped_band, 1.09) \
  X(per_row_step, 21) \
  X(split_start, 1000) \
  X(part_bytes, 8) \
  X(bulk_latency, 2000) \
  X(bulk_bytes_per_slot, 16) \
  X(prestage_slowdown, 1) \
  X(memory_bytes, 12) \
  X(launch, 8000)
// clang-format on
