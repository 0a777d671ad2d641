/* grammar.h on xgrammar. Its exceptions stop here. */
#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <stdexcept>

extern "C" {
#include "text/grammar.h"
}

/* The library is built with XGRAMMAR_LOG_CUSTOMIZE, which leaves these two to us. */
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string &, int, const std::string &message) {
    throw std::runtime_error(message);
}

void LogMessageImpl(const std::string &, int, int, const std::string &) {}

} // namespace xgrammar

constexpr int64_t CACHE_BYTES = 256 << 20;

struct grammar_compiler {
    xgrammar::GrammarCompiler compiler;
    int64_t n_words; /* in a mask */
};

struct grammar {
    xgrammar::GrammarMatcher matcher;
    int64_t n_words;
};

bool grammar_available(void) {
    return true;
}

/* Every mask is worked out while compiling. Left until its first use, each would stall all streams of the engine. */
grammar_compiler *grammar_compiler_create(const str *pieces, int n_tokens, const int *stop_tokens, int n_stop_tokens) {
    std::vector<std::string> vocabulary(n_tokens);
    for (int i = 0; i < n_tokens; i++) vocabulary[i].assign(pieces[i].p, pieces[i].n);
    std::vector<int32_t> stops(stop_tokens, stop_tokens + n_stop_tokens);
    xgrammar::TokenizerInfo info(vocabulary, xgrammar::VocabType::RAW, n_tokens, stops);
    return new grammar_compiler{{info, /* threads */ 1, /* cache */ true, CACHE_BYTES}, DIV_UP(n_tokens, 32)};
}

void grammar_compiler_free(grammar_compiler *c) {
    delete c;
}

grammar *grammar_compile(grammar_compiler *c, str ebnf, struct error *err) try {
    return new grammar{{c->compiler.CompileGrammar(std::string(ebnf.p, ebnf.n))}, c->n_words};
} catch (const std::exception &e) {
    error_set(err, "the grammar does not compile: %s", e.what());
    return nullptr;
}

void grammar_free(grammar *g) {
    delete g;
}

bool grammar_is_valid(str ebnf) try {
    xgrammar::TokenizerInfo no_tokens(std::vector<std::string>{});
    xgrammar::GrammarCompiler(no_tokens, /* threads */ 1, /* cache */ false)
        .CompileGrammar(std::string(ebnf.p, ebnf.n));
    return true;
} catch (const std::exception &) {
    return false;
}

void grammar_mask(grammar *g, uint32_t *mask) try {
    DLTensor tensor{mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &g->n_words, nullptr, 0};
    g->matcher.FillNextTokenBitmask(&tensor);
} catch (const std::exception &) {
    std::fill_n(mask, g->n_words, 0);
}

bool grammar_accept(grammar *g, int token) try {
    return g->matcher.AcceptToken(token);
} catch (const std::exception &) {
    return false;
}

bool grammar_complete(const grammar *g) {
    return g->matcher.IsCompleted();
}

void grammar_restart(grammar *g) {
    g->matcher.Reset();
}

void grammar_roll_back(grammar *g, int n) {
    g->matcher.Rollback(n);
}
