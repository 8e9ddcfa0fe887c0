#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tegula::sim {

struct Token {
  enum Kind : uint8_t { End, Word, Directive, Number, String, Punctuation };
  std::string_view text;
  uint32_t line;
  Kind kind;
};

/// Splits PTX into tokens, the last of which is End. Debug sections are left out.
std::vector<Token> tokenize(std::string_view text);

struct Literal {
  enum Kind : uint8_t { Integer, Single, Double };
  uint64_t bits = 0;
  Kind kind = Integer;
};

/// A position among tokens. Every method throws LoadError where the text is not as it expects.
class Cursor {
public:
  Cursor() = default;
  explicit Cursor(const Token *at) : at(at) {}

  const Token &peek() const { return *at; }
  const Token &next();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string_view word();
  /// A number with an optional minus sign.
  Literal literal();
  uint64_t integer(uint64_t most);
  std::string string();
  [[noreturn]] void fail(const std::string &message) const;
  [[noreturn]] void unexpected(const std::string &wanted) const;

private:
  const Token *at = nullptr;
};

[[noreturn]] void failAt(uint32_t line, const std::string &message);

/// A name from the PTX, cut short and made safe to print.
std::string quoted(std::string_view name);

} // namespace tegula::sim
