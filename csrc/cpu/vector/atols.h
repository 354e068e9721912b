// Brings a mask and a tensor atol into the form that the kernels read. The loops select with
// masks, not branches, so that they vectorize.
#pragma once

template <class Word>
[[gnu::always_inline]] inline Word ones_if_selected(Bool entry) {
  const auto byte = static_cast<int8_t>(entry.bits != 0 ? -1 : 0);
  return static_cast<Word>(static_cast<std::make_signed_t<Word>>(byte));
}

// Invalid entries become NaN, and -0 and those that are left out become 0. Returns whether any is
// rare.
template <class T, class Stored>
bool copy_atols(const Stored* __restrict from, const Bool* __restrict mask, int64_t count,
                T* __restrict to) {
  Bits<T> signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits<T> bits = to_bits(widen<T>(from[i]));
    if (mask != nullptr) {
      bits &= ones_if_selected<Bits<T>>(mask[i]);
    }
    signs |= bits | (to_bits(static_cast<T>(kMaxCommonTolerance)) - bits);
    to[i] = bit_cast<T>(bits);
  }
  bool has_rare = false;
  for (int64_t i = 0; std::signbit(bit_cast<T>(signs)) && i < count; ++i) {
    has_rare |= !is_valid_atol(to[i]) || is_rare_tolerance(to[i]);
    to[i] = is_valid_atol(to[i]) ? std::fabs(to[i]) : std::numeric_limits<T>::quiet_NaN();
  }
  return has_rare;
}

template <class T>
void read_atols(const void* entries, DType dtype, const Bool* mask, int64_t count, Atols& atols) {
  visit_dtype(dtype, [&]<class Stored>(Stored) {
    if constexpr (is_real_float(dtype_of(Stored{}))) {
      const auto* from = static_cast<const Stored*>(entries);
      atols.has_doubles = std::is_same_v<T, double> || std::is_same_v<Stored, double>;
      if constexpr (std::is_same_v<T, double>) {
        atols.has_rare = copy_atols(from, mask, count, atols.doubles);
      } else if constexpr (std::is_same_v<Stored, double>) {
        atols.has_rare = copy_atols(from, mask, count, atols.doubles);
        widen_all<float, double>(atols.doubles, count, atols.floats);
      } else {
        atols.has_rare = copy_atols(from, mask, count, atols.floats);
      }
    }
  });
}

// Counts short runs in a byte, so that the loop vectorizes on whole registers of bytes.
// NOLINTNEXTLINE(misc-definitions-in-headers): once in each instruction set's namespace
int64_t count_selected(const Bool* mask, int64_t count) {
  constexpr int64_t kRun = 192;
  int64_t total = 0;
  int64_t start = 0;
  for (; start + kRun <= count; start += kRun) {
    uint8_t in_run = 0;
    for (int64_t i = 0; i < kRun; ++i) {
      in_run += smaller<uint8_t>(mask[start + i].bits, 1);
    }
    total += in_run;
  }
  for (; start < count; ++start) {
    total += value_of(mask[start]);
  }
  return total;
}

template <class Word>
[[gnu::always_inline]] inline void copy_word(const char* from, int64_t i, Bool entry, char* to) {
  Word word;
  memcpy(&word, from + i * sizeof(Word), sizeof(Word));
  word &= ones_if_selected<Word>(entry);
  memcpy(to + i * sizeof(Word), &word, sizeof(Word));
}

// Both operands in one loop, since spreading the mask's bytes is most of the work.
template <class A, class B>
void copy_selected(const char* __restrict a, const char* __restrict b, const Bool* __restrict mask,
                   int64_t count, char* __restrict a_copy, char* __restrict b_copy) {
  using WordA = std::conditional_t<sizeof(A) == 2, uint16_t, Bits<A>>;
  using WordB = std::conditional_t<sizeof(B) == 2, uint16_t, Bits<B>>;
  constexpr int64_t kWords = sizeof(A) / sizeof(WordA);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t word = 0; word < kWords; ++word) {
      copy_word<WordA>(a, i * kWords + word, mask[i], a_copy);
      copy_word<WordB>(b, i * kWords + word, mask[i], b_copy);
    }
  }
}
