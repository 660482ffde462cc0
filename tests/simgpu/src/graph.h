// The capture of a CUDA graph. There is at most one at a time in a process.
#pragma once

#include "device.h"

namespace sim {

// If the stream is being captured, takes the work into the graph and returns true.
bool capture(Stream& stream, Work& work);
bool is_captured(Stream& stream);

// For a stream that waits for an event that was recorded in the capture.
void join_capture(Stream& stream);

// A query or a wait ruins a capture, unless its thread has left the global capture mode.
bool ruins_capture();

}  // namespace sim
