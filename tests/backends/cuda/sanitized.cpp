// One launch as a program of its own, so that AddressSanitizer knows where each tensor ends.
//
// Standard input holds `header`, where a size of -1 is a null pointer, and then the tensors. Standard output gets the
// tensors back.

#include <stdio.h>
#include <stdlib.h>

#include "emulator.h"

extern "C" void launch(const void* arguments, unsigned blocks, unsigned threads);

int main() {
  constexpr int TENSORS = 6, NUMBERS = 7;
  struct {
    long long blocks, threads, backwards, skipped_barrier, numbers[NUMBERS], bytes[TENSORS];
  } header;
  if (fread(&header, sizeof header, 1, stdin) != 1) return 2;
  struct {
    void* tensors[TENSORS];
    long long numbers[NUMBERS];
  } arguments = {};
  for (int i = 0; i < NUMBERS; ++i) arguments.numbers[i] = header.numbers[i];
  for (int i = 0; i < TENSORS; ++i) {
    if (header.bytes[i] < 0) continue;
    arguments.tensors[i] = malloc(header.bytes[i]);
    if (fread(arguments.tensors[i], header.bytes[i], 1, stdin) != 1) return 2;
  }
  emulated.backwards = header.backwards, emulated.skipped_barrier = header.skipped_barrier;
  launch(&arguments, header.blocks, header.threads);
  for (int i = 0; i < TENSORS; ++i) {
    if (header.bytes[i] >= 0) fwrite(arguments.tensors[i], header.bytes[i], 1, stdout);
  }
}
