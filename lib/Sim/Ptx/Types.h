#pragma once

// PTX's fundamental types.

#include <cstdint>
#include <optional>
#include <string_view>

namespace tegula::sim {

// clang-format off
enum class Type : uint8_t {
  Pred, B8, B16, B32, B64, U8, U16, U32, U64, S8, S16, S32, S64,
  F16, F16x2, BF16, BF16x2, TF32, F32, F64, E4M3, E5M2, E4M3x2, E5M2x2, F32x2,
  E2M1, E2M3, E3M2, UE8M0, UE4M3, E2M1x2, E2M3x2, E3M2x2, UE8M0x2
};

inline constexpr struct { std::string_view name; uint8_t bytes; } kTypes[] = {
  {"pred", 0}, {"b8", 1}, {"b16", 2}, {"b32", 4}, {"b64", 8}, {"u8", 1}, {"u16", 2}, {"u32", 4},
  {"u64", 8}, {"s8", 1}, {"s16", 2}, {"s32", 4}, {"s64", 8}, {"f16", 2}, {"f16x2", 4}, {"bf16", 2},
  {"bf16x2", 4}, {"tf32", 4}, {"f32", 4}, {"f64", 8}, {"e4m3", 1}, {"e5m2", 1}, {"e4m3x2", 2},
  {"e5m2x2", 2}, {"f32x2", 8}, {"e2m1", 1}, {"e2m3", 1}, {"e3m2", 1}, {"ue8m0", 1}, {"ue4m3", 1},
  {"e2m1x2", 1}, {"e2m3x2", 2}, {"e3m2x2", 2}, {"ue8m0x2", 2}};
// clang-format on

constexpr unsigned bytesOf(Type type) { return kTypes[int(type)].bytes; }
constexpr unsigned bitsOf(Type type) { return 8 * bytesOf(type); }
constexpr bool isBits(Type type) { return type >= Type::B8 && type <= Type::B64; }
constexpr bool isSigned(Type type) { return type >= Type::S8 && type <= Type::S64; }
constexpr bool isInteger(Type type) { return type >= Type::U8 && type <= Type::S64; }
constexpr bool isFloat(Type type) { return type >= Type::F16; }

/// The type of each half of a packed pair; any other type is its own element.
constexpr Type elementOf(Type type) {
  switch (type) {
  case Type::F16x2:
    return Type::F16;
  case Type::BF16x2:
    return Type::BF16;
  case Type::E4M3x2:
    return Type::E4M3;
  case Type::E5M2x2:
    return Type::E5M2;
  case Type::F32x2:
    return Type::F32;
  case Type::E2M1x2:
    return Type::E2M1;
  case Type::E2M3x2:
    return Type::E2M3;
  case Type::E3M2x2:
    return Type::E3M2;
  case Type::UE8M0x2:
    return Type::UE8M0;
  default:
    return type;
  }
}
constexpr bool isPair(Type type) { return elementOf(type) != type; }

constexpr Type bitsType(unsigned bytes) {
  return bytes == 1 ? Type::B8 : bytes == 2 ? Type::B16 : bytes == 4 ? Type::B32 : Type::B64;
}

inline std::optional<Type> typeNamed(std::string_view name) {
  for (unsigned i = 0; i < std::size(kTypes); ++i)
    if (kTypes[i].name == name)
      return Type(i);
  return std::nullopt;
}

constexpr uint64_t lowBits(unsigned count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

/// Widens the low bits of `value` as `type` asks: with its sign or with zeros.
constexpr uint64_t extend(uint64_t value, Type type) {
  unsigned spare = (64 - bitsOf(type)) & 63;
  return isSigned(type) ? uint64_t(int64_t(value << spare) >> spare) : value << spare >> spare;
}

constexpr uint64_t alignUp(uint64_t value, uint64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

} // namespace tegula::sim
