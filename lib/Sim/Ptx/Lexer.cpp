#include "Lexer.h"

#include "tegula/Sim/Engine.h"

#include <algorithm>
#include <bit>
#include <charconv>

namespace tegula::sim {
namespace {

bool isDigit(char c) { return c >= '0' && c <= '9'; }
bool isLetter(char c) { return ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$'; }

class Scanner {
public:
  explicit Scanner(std::string_view text) : text(text) {}

  Token next() {
    skipBlanks();
    size_t start = at;
    Token::Kind kind = scan();
    return {text.substr(start, at - start), line, kind};
  }

  void skipSection() {
    size_t end = text.find('}', at);
    if (end == text.npos)
      failAt(line, "a .section has no end");
    moveTo(end + 1);
  }

private:
  char look(size_t ahead = 0) const { return at + ahead < text.size() ? text[at + ahead] : 0; }

  void moveTo(size_t end) {
    line += std::count(text.begin() + at, text.begin() + end, '\n');
    at = end;
  }

  void skipBlanks() {
    for (;;) {
      char c = look();
      if (c == ' ' || c == '\t' || c == '\r' || c == '\n') {
        line += c == '\n';
        ++at;
      } else if (c == '/' && look(1) == '/') {
        at = std::min(text.find('\n', at), text.size());
      } else if (c == '/' && look(1) == '*') {
        size_t end = text.find("*/", at + 2);
        if (end == text.npos)
          failAt(line, "a comment has no end");
        moveTo(end + 2);
      } else {
        return;
      }
    }
  }

  Token::Kind scan() {
    char first = look();
    if (!first)
      return Token::End;
    size_t start = at++;
    if (isLetter(first) || first == '%') {
      while (isLetter(look()) || isDigit(look()) || look() == '.' ||
             (look() == ':' && look(1) == ':'))
        at += look() == ':' ? 2 : 1;
      return Token::Word;
    }
    if (first == '.') {
      while (isLetter(look()) || isDigit(look()))
        ++at;
      return Token::Directive;
    }
    if (isDigit(first)) {
      bool prefixed = first == '0' && isLetter(look()) && (look() | 32) != 'e';
      while (isLetter(look()) || isDigit(look()) || look() == '.' ||
             (!prefixed && (look() == '-' || look() == '+') && (text[at - 1] | 32) == 'e'))
        ++at;
      return Token::Number;
    }
    if (first == '"') {
      for (; look() != '"'; at += look() == '\\' ? 2 : 1)
        if (!look() || look() == '\n')
          failAt(line, "a string has no end");
      ++at;
      return Token::String;
    }
    if (std::string_view(",;:{}[]()<>+-|!@=").find(first) == text.npos)
      failAt(line, "unexpected character " + quoted(text.substr(start, 1)));
    return Token::Punctuation;
  }

  std::string_view text;
  size_t at = 0;
  uint32_t line = 1;
};

bool parseDigits(std::string_view text, int base, uint64_t &value) {
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return error == std::errc() && end == text.data() + text.size();
}

bool parseLiteral(std::string_view text, Literal &literal) {
  char prefix = text.size() > 2 && text[0] == '0' ? text[1] | 32 : 0;
  if (prefix == 'f' || prefix == 'd') {
    literal.kind = prefix == 'f' ? Literal::Single : Literal::Double;
    return text.size() == (prefix == 'f' ? 10 : 18) &&
           parseDigits(text.substr(2), 16, literal.bits);
  }
  if (prefix != 'x' && text.find_first_of(".eE") != text.npos) {
    double value = 0;
    auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    literal = {std::bit_cast<uint64_t>(value), Literal::Double};
    return error == std::errc() && end == text.data() + text.size();
  }
  if (text.back() == 'U')
    text.remove_suffix(1);
  if (prefix == 'x' || prefix == 'b')
    return parseDigits(text.substr(2), prefix == 'x' ? 16 : 2, literal.bits);
  return parseDigits(text, text[0] == '0' ? 8 : 10, literal.bits);
}

} // namespace

void failAt(uint32_t line, const std::string &message) {
  throw LoadError("PTX line " + std::to_string(line) + ": " + message);
}

std::string quoted(std::string_view name) {
  std::string result = "'";
  for (char c : name.substr(0, 160))
    result += c >= ' ' && c <= '~' ? c : '?';
  return result + "'";
}

std::vector<Token> tokenize(std::string_view text) {
  std::vector<Token> tokens;
  tokens.reserve(text.size() / 5);
  Scanner scanner(text);
  for (;;) {
    Token token = scanner.next();
    if (token.kind == Token::Directive && token.text == ".section") {
      scanner.skipSection();
      continue;
    }
    tokens.push_back(token);
    if (token.kind == Token::End)
      return tokens;
  }
}

const Token &Cursor::next() {
  if (at->kind == Token::End)
    fail("the text ends too soon");
  return *at++;
}

bool Cursor::accept(std::string_view text) {
  if (at->text.size() != text.size() || at->text[0] != text[0] || at->text != text)
    return false;
  ++at;
  return true;
}

void Cursor::expect(std::string_view text) {
  if (!accept(text))
    unexpected(quoted(text));
}

std::string_view Cursor::word() {
  if (at->kind != Token::Word)
    unexpected("a name");
  return next().text;
}

Literal Cursor::literal() {
  bool negative = accept("-");
  Literal result;
  if (at->kind != Token::Number || !parseLiteral(at->text, result))
    unexpected("a number");
  ++at;
  if (negative)
    result.bits = result.kind == Literal::Integer
                      ? -result.bits
                      : result.bits ^ 1ull << (result.kind == Literal::Single ? 31 : 63);
  return result;
}

uint64_t Cursor::integer(uint64_t most) {
  Literal result = literal();
  if (result.kind != Literal::Integer || result.bits > most)
    fail("expected an integer of at most " + std::to_string(most));
  return result.bits;
}

std::string Cursor::string() {
  if (at->kind != Token::String)
    unexpected("a string");
  std::string_view text = next().text;
  std::string result;
  for (size_t i = 1; i + 1 < text.size(); ++i) {
    uint64_t octal = 0;
    if (text[i] != '\\') {
      result += text[i];
    } else if (i + 4 < text.size() && parseDigits(text.substr(i + 1, 3), 8, octal)) {
      result += char(octal);
      i += 3;
    } else {
      char escaped = text[++i];
      result += escaped == 'n' ? '\n' : escaped == 't' ? '\t' : escaped;
    }
  }
  return result;
}

void Cursor::fail(const std::string &message) const { failAt(at->line, message); }

void Cursor::unexpected(const std::string &wanted) const {
  fail("expected " + wanted + ", found " + (at->kind == Token::End ? "the end" : quoted(at->text)));
}

} // namespace tegula::sim
