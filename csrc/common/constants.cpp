#include "common/constants.h"

repro::Constants& repro::constants() {
  static Constants values;
  return values;
}
