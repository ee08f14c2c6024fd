/* A small key-value service with a rare stall, for `cargo xtask demo`. Nearly every request is a quick insert. Once the
 * table is full enough, one request has to move every entry to a larger table. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))

enum { FIRST_SLOTS = 1 << 21, REQUESTS = 20000, REQUESTS_BEFORE_STALL = 10000 };

struct table {
    uint64_t *slots;
    size_t capacity, used;
};

static void place(struct table *table, uint64_t key) {
    size_t slot = key * 0x9e3779b97f4a7c15 >> 20;
    while (table->slots[slot % table->capacity]) slot++;
    table->slots[slot % table->capacity] = key;
    table->used++;
}

static struct table new_table(size_t capacity) {
    struct table table = {calloc(capacity, sizeof(uint64_t)), capacity, 0};
    if (!table.slots) abort();
    return table;
}

NOINLINE void rehash(struct table *table) {
    struct table larger = new_table(table->capacity * 2);
    for (size_t slot = 0; slot < table->capacity; slot++)
        if (table->slots[slot]) place(&larger, table->slots[slot]);
    free(table->slots);
    *table = larger;
}

NOINLINE void table_insert(struct table *table, uint64_t key) {
    if (table->used * 2 >= table->capacity) rehash(table);
    place(table, key);
}

NOINLINE size_t handle_request(struct table *table, uint64_t key) {
    table_insert(table, key);
    return table->used;
}

static void serve(void) {
    struct table table = new_table(FIRST_SLOTS);
    uint64_t key = 1;
    while (table.used < FIRST_SLOTS / 2 - REQUESTS_BEFORE_STALL) place(&table, key++);
    for (int request = 0; request < REQUESTS; request++) {
        handle_request(&table, key++);
        if (request % 2 == 0) usleep(50);
    }
    printf("service: handled %d requests\n", REQUESTS);
    free(table.slots);
}

int main(int argc, char **argv) {
    do serve();
    while (argc > 1 && !strcmp(argv[1], "forever"));
    return 0;
}
