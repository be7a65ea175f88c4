// setup.py compiles this with the flags of the instruction set.
#define SDC_MODULE _portable
#include "module.h"
