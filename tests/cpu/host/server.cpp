// Runs the CPU kernels without torch, on memory that it shares with emulator.py. For each kernel's number on standard
// input, it runs the params at the start of that memory, and answers with the emulated instructions that this used.
#include <sys/mman.h>
#include <sys/stat.h>

#include <iostream>

#include "cpu/runtime.h"
#include "emulated.h"

int64_t fusedops::cpu::thread_count() { return 3; }

void fusedops::cpu::run_job(const Job& job, int64_t) {
  for (int64_t piece = job.pieces; piece-- > 0;) job.run(job.context, piece);
}

int main(int, char** argv) {
  const int file = std::atoi(argv[1]);
  struct stat status;
  fstat(file, &status);
  void* const memory = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::cout << fusedops::cpu::instruction_set().name << ' ' << reinterpret_cast<uintptr_t>(memory) << std::endl;
  for (int number; std::cin >> number;) {
    reinterpret_cast<void (*const*)(const void*)>(&fusedops::cpu::kernels())[number](memory);
    emulated::require(!emulated::tiles.configured, "the kernel did not release AMX's tiles");
    for (const char* instruction : std::exchange(emulated::used, {})) std::cout << instruction << ' ';
    std::cout << std::endl;
  }
}
