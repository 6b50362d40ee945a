// Lets a tuning harness, built with REPRO_TUNE, replace a plan's constant.
#pragma once

#ifdef REPRO_TUNE
int tuned(const char* name, int value);
#define TUNE(name, value) tuned(#name, value)
#else
#define TUNE(name, value) (value)
#endif
