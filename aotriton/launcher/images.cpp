#include "images.h"

#include <deque>
#include <stdexcept>
#include <tuple>

#include "driver.h"

namespace attnmux::aotriton {
namespace {

constexpr int64_t kMostThreads = (int64_t(1) << 31) - 1;  // in one launch; AMD counts them in 32 bits

using Kind = std::tuple<ElementType, bool>;  // the second is whether it has features
using Images = std::vector<const Image*>;

struct Registry {
  std::mutex mutex;
  std::deque<Image> images;  // a deque keeps its elements in place
  std::deque<Images> image_sets;
  std::map<std::string, std::map<Kind, std::map<int, const Images*>>> by_architecture;
  std::map<int, std::string> architectures;  // by device
};

// Never destroyed: another thread may still be launching when the process exits.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

ElementType element_named(const std::string& dtype) {
  if (dtype == "bfloat16") return ElementType::BFloat16;
  if (dtype == "float16") return ElementType::Float16;
  if (dtype == "float32") return ElementType::Float32;
  throw std::invalid_argument("the launcher has no dtype " + dtype);
}

}  // namespace

Image::Image(const ImageRecord& record)
    : kernel(record.kernel),
      rows(record.rows),
      step(record.step),
      columns(record.columns),
      most_width(record.most_width),
      most_queries(record.most_queries),
      most_keys(record.most_keys),
      threads(record.threads),
      name_(record.name),
      symbol_(record.symbol),
      code_(record.code, record.code_bytes),
      shared_bytes_(record.shared_bytes),
      offsets_(argument_offsets(record.arguments)) {}

void* Image::function_on(int device) const {
  const std::lock_guard lock(mutex_);
  void*& function = functions_[device];
  if (function != nullptr) return function;
  try {
    return function = driver::load_function(code_.data(), symbol_.c_str(), shared_bytes_);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(error.what() + (", while loading the image " + name_));
  }
}

void Image::launch(Arguments& arguments, int64_t programs, const Launch& launch, int layers) const {
  if (launch.is_rehearsal()) return;
  void* pointers[kMostArguments];
  char* const first = reinterpret_cast<char*>(&arguments);
  for (size_t i = 0; i < offsets_.size(); ++i) pointers[i] = first + offsets_[i];
  void* const function = function_on(launch.device);
  const int64_t most = kMostThreads / threads;
  for (int64_t& done = arguments.grid.first_program = 0; done < programs; done += most) {
    driver::launch(function, std::min(most, programs - done), layers, threads, shared_bytes_, launch.stream, pointers);
  }
}

const Image* ImageSet::find(std::string_view kernel, int columns) const {
  const auto fits = [](int size, int most) { return most == 0 || size <= most; };
  for (const Image* image : images) {
    if (image->kernel == kernel && fits(width, image->most_width) && fits(queries, image->most_queries) &&
        fits(keys, image->most_keys) && (columns == 0 || columns == image->columns))
      return image;
  }
  return nullptr;
}

const Image& ImageSet::at(std::string_view kernel, int columns) const {
  if (const Image* image = find(kernel, columns)) return *image;
  throw std::runtime_error("attnmux: the manifest lists no image of " + std::string(kernel) + "; reinstall attnmux");
}

ImageSet find_image_set(const ForwardParams& params, bool has_features, int device) {
  Registry& known = registry();
  const std::lock_guard lock(known.mutex);
  std::string& architecture = known.architectures[device];
  if (architecture.empty()) architecture = driver::architecture(device);
  const auto& by_head_dim = known.by_architecture[architecture][{params.element, has_features}];
  const int width = std::max(params.query.width, params.value.width);
  const auto found = by_head_dim.lower_bound(width);
  if (found == by_head_dim.end()) {
    throw std::invalid_argument("attnmux: no image for this dtype and these head dims is loaded for " + architecture);
  }
  return {*found->second, width, params.band.queries, params.band.keys, architecture == "sm_90"};
}

// Copies an image set, for the devices of one architecture. Returns null, or why it could not.
extern "C" [[gnu::visibility("default")]] const char* attnmux_aotriton_add_image_set(const char* architecture,
                                                                                     const char* dtype, int head_dim,
                                                                                     int has_features,
                                                                                     const ImageRecord* records,
                                                                                     int count) {
  Registry& known = registry();
  const std::lock_guard lock(known.mutex);
  try {
    Images image_set;
    for (int i = 0; i < count; ++i) image_set.push_back(&known.images.emplace_back(records[i]));
    const Kind kind{element_named(dtype), has_features != 0};
    known.by_architecture[architecture][kind][head_dim] = &known.image_sets.emplace_back(image_set);
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string cause;
    return (cause = error.what()).c_str();
  }
}

}  // namespace attnmux::aotriton
