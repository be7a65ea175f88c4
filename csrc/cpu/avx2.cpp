// setup.py compiles this with the flags of the instruction set.
#define SDC_MODULE _avx2
#include "module.h"
