// Takes the place of processor.cpp, and claims every feature. Variables make it AMD's, or make the system refuse AMX.
#include "cpu/processor.h"
#include "emulated.h"

fusedops::cpu::Processor fusedops::cpu::detect_processor() {
  const bool is_amd = std::getenv("EMULATE_AMD");
  return {is_amd, true, true, true, true, true, !is_amd, true, true, true};
}

bool fusedops::cpu::request_amx() { return emulated::amx_is_permitted = !std::getenv("REFUSE_AMX"); }
