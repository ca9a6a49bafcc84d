// Checks that a device and its links compute the right numbers, and times them. Each throws what it
// finds wrong. Rates are the best of a few tries, since other programs can only lower them.
#pragma once

#include "worker/comm/communicator.h"
#include "worker/doctor/report.h"

namespace lockstep {

// FLOP/s in large matrix products, as the trainer's layers compute them.
double ProbeProducts(c10::Device device, at::ScalarType dtype);

// Bytes read and written in a second, by a copy that no cache holds.
double ProbeMemory(c10::Device device);

// All ranks call this together, and all throw if one got a wrong result.
LinkFigures ProbeLinks(Communicator& group, c10::Device device);

// Takes the libraries' unchanged pages out of this process's resident memory until they are used
// again. An engine starts that way, since it is a fork.
void UnmapLibraryPages();

}  // namespace lockstep
