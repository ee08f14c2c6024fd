/* A thousand functions, with types, variables and inlined calls. It is linked many times over to make a large program. */
#define KEPT __attribute__((used, noipa))

static inline __attribute__((always_inline)) long mix(long value, long salt) {
    for (int round = 0; round < (salt & 7); round++) value = value * 31 + (salt >> round);
    return value;
}

#define ONE(n)                                                                                                         \
    struct record_##n {                                                                                                \
        long key, weight, limit;                                                                                       \
        struct record_##n *next;                                                                                       \
    };                                                                                                                 \
    static KEPT long visit_##n(const struct record_##n *record, long seed) {                                           \
        long total = n;                                                                                                \
        for (; record; record = record->next) {                                                                        \
            long key = mix(record->key, seed), weight = mix(record->weight, key);                                      \
            total += key < record->limit ? mix(total, weight) : weight;                                                \
        }                                                                                                              \
        return total;                                                                                                  \
    }
#define TEN(n) ONE(n##0) ONE(n##1) ONE(n##2) ONE(n##3) ONE(n##4) ONE(n##5) ONE(n##6) ONE(n##7) ONE(n##8) ONE(n##9)
#define HUNDRED(n) TEN(n##0) TEN(n##1) TEN(n##2) TEN(n##3) TEN(n##4) TEN(n##5) TEN(n##6) TEN(n##7) TEN(n##8) TEN(n##9)

HUNDRED(10) HUNDRED(11) HUNDRED(12) HUNDRED(13) HUNDRED(14) HUNDRED(15) HUNDRED(16) HUNDRED(17) HUNDRED(18) HUNDRED(19)
