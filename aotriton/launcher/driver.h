// The few calls to a GPU driver that launching an image takes. Each vendor has a file that finds them at run
// time, so that the library links to no driver. All throw on failure, and those that take none act on the current
// device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace attnmux::aotriton::driver {

// Such as "sm_90" or "gfx942".
std::string architecture(int device);
int multiprocessors(int device);

// Makes sure that this thread can reach `device`, which torch has made current.
void bind_thread(int device);

// Works under graph capture too. The module stays loaded for the life of the process.
void* load_function(const void* image, const char* symbol, int shared_bytes);

// The grid has `blocks` along x, and `layers` along y.
void launch(void* function, unsigned blocks, unsigned layers, int threads, int shared_bytes, void* stream,
            void** arguments);
void clear(void* memory, size_t bytes, void* stream);

}  // namespace attnmux::aotriton::driver
