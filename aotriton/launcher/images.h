// The images that Python has checked and handed over, and their functions on each device.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "arguments.h"

namespace attnmux::aotriton {

// Mirrored by _Record in the package's `aotriton` backend.
struct ImageRecord {
  const char *name, *kernel, *symbol, *arguments, *code;
  int64_t code_bytes;
  int rows, step, columns, most_width, most_queries, most_keys, threads, shared_bytes;
};

class Image {
 public:
  explicit Image(const ImageRecord& record);

  // Loads the image on its first launch on each device. Sets `grid.first_program`, since one grid may not hold them
  // all.
  void launch(Arguments& arguments, int64_t programs, const Launch& launch, int layers = 1) const;

  const std::string kernel;
  const int rows, step, columns, most_width, most_queries, most_keys, threads;  // see Tile in aotriton/tiles.py

 private:
  void* function_on(int device) const;

  const std::string name_, symbol_, code_;
  const int shared_bytes_;
  const std::vector<size_t> offsets_;
  mutable std::mutex mutex_;
  mutable std::map<int, void*> functions_;
};

// As one call sees it.
struct ImageSet {
  const std::vector<const Image*>& images;  // never freed
  int width, queries, keys;
  bool is_for_hopper;

  // The first that fits the call, and has these `columns` if they are given.
  const Image* find(std::string_view kernel, int columns = 0) const;  // or null
  const Image& at(std::string_view kernel, int columns = 0) const;    // or throws
};

// The narrowest image set that holds the call's head dims, among the plain ones or those with features.
ImageSet find_image_set(const ForwardParams& params, bool has_features, int device);

}  // namespace attnmux::aotriton
