// The images that Python has checked and handed over, and their functions on each device.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "aotriton/arguments.h"

namespace attnmux::aotriton {

// Mirrored by _Record in attnmux/backends/_aotriton.py.
struct ImageRecord {
  const char *name, *kernel, *symbol, *arguments, *code;
  int64_t code_bytes;
  int rows, columns, threads, shared_bytes;
};

class Image {
 public:
  explicit Image(const ImageRecord& record);

  // Loads the image on its first launch on each device.
  void launch(const Arguments& arguments, unsigned blocks, const Launch& launch) const;

  const std::string kernel;
  const int rows, columns, threads;

 private:
  void* function_on(int device) const;

  const std::string name_, symbol_, code_;
  const int shared_bytes_;
  const std::vector<size_t> offsets_;
  mutable std::mutex mutex_;
  mutable std::map<int, void*> functions_;
};

// Forward's image, and then backward's in the order of their launches. Images are never freed.
using Variant = std::vector<const Image*>;

// The narrowest variant that holds the call's head dims.
const Variant& find_variant(const ForwardParams& params, int device);

}  // namespace attnmux::aotriton
