// What a handler sees of XLA's foreign function interface, version 0.3. A record that XLA owns is
// described only as far as its last field that we use.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tegula::xla::abi {

constexpr int kMinorVersion = 3;
constexpr int kMetadataQuery = 1, kStringAttribute = 4, kFailedPrecondition = 9;

struct Error;
struct Extension;

/// Most records start with their own size, so that later versions can add fields.
struct Header {
  size_t size;
  Extension *extensions = nullptr;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct Extension {
  size_t size;
  int kind;
  Extension *next;
  Metadata *metadata; ///< Only in a `kMetadataQuery`.
};

struct NewError {
  Header header{sizeof(NewError)};
  const char *message;
  int code;
};

struct StreamQuery {
  Header header{sizeof(StreamQuery)};
  void *execution;
  void *stream = nullptr;
};

struct Api {
  Header header;
  Version version;
  const void *internal;
  Error *(*createError)(NewError *);
  const void *unused[3];
  Error *(*getStream)(StreamQuery *);
};

struct Buffer {
  Header header;
  int element;
  void *data;
  int64_t rank;
  const int64_t *shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int *kinds;
  const Buffer *const *items;
};

struct Text {
  const char *data;
  size_t length;
};

struct Attributes {
  Header header;
  int64_t count;
  const int *kinds;
  const Text *const *names;
  const void *const *items;
};

struct CallFrame {
  Header header;
  const Api *api;
  void *execution;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

} // namespace tegula::xla::abi
