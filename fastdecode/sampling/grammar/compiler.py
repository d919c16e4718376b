"""Compiles grammars on the calling thread, within limits, and caches the most recently used ones."""

import functools
import signal
import subprocess
import sys
from pathlib import Path

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from fastdecode.config import ParameterValueError
from fastdecode.sampling.grammar.spec import Grammar

MAX_COMPILE_SECONDS = 0.4  # of CPU time, so that the load on the machine does not decide what is refused
MAX_CACHED_GRAMMARS = 64
_TRIAL_TIMEOUT = 30  # seconds of wall time, for a platform without a CPU timer
_TRIAL_SCRIPT = str(Path(__file__).with_name("trial_compile.py"))
_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error contains the output so far


def format_matcher_error(matcher: LLMatcher) -> str:
    """The cause, without the excerpt of the grammar that llguidance appends."""
    lines = matcher.get_error().splitlines()
    causes = [lines[0], *(line for line in lines[1:] if line.startswith("error: "))]
    return " ".join(cause[:300] for cause in causes).rstrip(".")


def _find_exceeded_limit(source: str) -> str | None:
    command = [sys.executable, "-I", "-S", _TRIAL_SCRIPT, llguidance.__path__[0], str(MAX_COMPILE_SECONDS)]
    time_limit = f"is too complex: it takes more than {MAX_COMPILE_SECONDS} seconds to compile"
    try:
        result = subprocess.run(command, input=source.encode(), capture_output=True, timeout=_TRIAL_TIMEOUT)
    except subprocess.TimeoutExpired:
        return time_limit
    if result.returncode == 0 and result.stdout:
        return None
    if result.returncode in (0, 1):
        raise RuntimeError(f"The grammar compiler's process failed: {result.stderr.decode(errors='replace')}")
    if hasattr(signal, "SIGPROF") and result.returncode == -signal.SIGPROF:
        return time_limit
    return "is nested too deeply: a chain of references, rules or optional properties overflows the compiler's stack"


class GrammarCompiler:
    """Any thread may call it. Compilation releases the GIL."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self.vocabulary = vocabulary
        self._get_initial_state = functools.lru_cache(MAX_CACHED_GRAMMARS)(self._compile_source)

    def compile_grammar(self, grammar: Grammar, cache_salt: str | None = None) -> LLMatcher:
        """The initial state, which the caller must copy. A hit shows in the latency, so each salt has its own entry."""
        state = self._get_initial_state(grammar.serialize_source(), cache_salt)
        if isinstance(state, str):
            raise ParameterValueError(f"{grammar.parameter} {state}.", grammar.parameter)
        return state

    def _compile_source(self, source: str, _cache_salt: str | None) -> LLMatcher | str:
        """The initial state, or why the grammar is refused."""
        if (reason := _find_exceeded_limit(source)) is not None:
            return reason
        matcher = LLMatcher(self.vocabulary, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # builds the lexer's first states, and detects a grammar that matches nothing
        if not matcher.is_error():
            return matcher
        cause = format_matcher_error(matcher)
        return "matches no text" if cause.startswith("NoExtension") else f"cannot be compiled: {cause}"
