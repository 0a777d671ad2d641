/* A set of strings with ids, which finds the longest of them that a text starts with. Start from {0}. */
#pragma once

#include "base/str.h"

struct trie {
    int first[256];          /* the node of each first byte, or 0: most of a text is ruled out here */
    struct trie_node *nodes; /* node 0 is not used */
    int n, room;
};

void trie_add(struct trie *t, struct str key, int id); /* the key is not empty */
void trie_free(struct trie *t);

/* The length of the longest key that starts the text, which is not empty, with its id; or 0. */
size_t trie_match(const struct trie *t, struct str text, int *id);
