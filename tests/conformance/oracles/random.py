"""The stream as docs/random.md defines it, in Python integers."""

import hashlib
import math

import numpy as np
from scipy import stats

from conformance.oracles import Oracle

MASK = 2**32 - 1
# Random123's known answers (D. E. Shaw Research), by key and counter.
PUBLISHED = {
    ((0, 0), (0, 0)): (0x6B200159, 0x99BA4EFE),
    ((MASK, MASK), (MASK, MASK)): (0x1CB996FC, 0xBB002BE7),
    ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3)): (0xC4923A9C, 0x483DF7A0),
}


def threefry(key, counter):
    words = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = (counter[0] + words[0]) & MASK, (counter[1] + words[1]) & MASK
    for turn in range(20):
        r = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        a = (a + b) & MASK
        b = (b << r & MASK | b >> 32 - r) ^ a
        if turn % 4 == 3:
            s = turn // 4 + 1
            a, b = (a + words[s % 3]) & MASK, (b + words[(s + 1) % 3] + s) & MASK
    return a, b


def signed(words):
    return np.array(words, np.uint32).view(np.int32)


def seeded(seed):
    return divmod(seed, 2**32)


def fold(key, *parts):
    for part in parts:
        if isinstance(part, int) and -(2**31) <= part < 2**31:
            counter = part & MASK, 1
        else:
            kind, text = (b"name", part) if isinstance(part, str) else (b"integer", f"{part:x}")
            digest = hashlib.blake2b(text.encode(), digest_size=8, person=kind).digest()
            first, second = np.frombuffer(digest, "<u4").tolist()
            counter = first, second | 2**31
        key = threefry(key, counter)
    return key


def draw(key, kind, shape, dtype="float64"):
    a, b = np.array([threefry(key, (i, 0)) for i in range(np.prod(shape))]).T
    values = {
        "bits": signed(a),
        "uniform": (a >> 8) / 2**24 + (dtype == "float64") * (b >> 3) / 2**53,
        "normal": np.sqrt(-2 * np.log(((a >> 1) + 0.5) / 2**31))
        * np.cos(math.pi * signed(b) / 2**31),
        "permutation": np.lexsort((signed(b), signed(a))),
    }
    return values[kind].reshape(shape)


def wide_words(key, count):
    """The first blocks of a draw, each as one integer of 64 bits."""
    return [a << 32 | b for a, b in (threefry(key, (i, 0)) for i in range(count))]


def integers(seed, high, p, logits):
    words = wide_words(seeded(seed), 21)
    u = np.array([word >> 40 << 24 | word >> 8 & 0xFFFFFF for word in words]) / 2**48
    noise = stats.gumbel_r.isf(draw(seeded(seed), "uniform", (7, *logits.shape)) + 2**-54)
    return [
        {
            "randint": np.array([-(10**9) + (3 * 10**9 * word >> 64) for word in words]),
            "randint-array": np.array(
                [n * word >> 64 for n, word in zip(high.tolist(), words, strict=True)]
            ),
            "bernoulli": u < 0.3,
            "bernoulli-array": u < p,
            "categorical": (logits + noise).argmax(-1),
        }
    ]


def truncated(seed, lower, upper):
    u = draw(seeded(seed), "uniform", (3, len(lower))) + 2**-54
    return [{"truncated_normal": stats.truncnorm.ppf(u, lower, upper)}]


def blocks(cipher):
    def compute(keys, counters):
        pairs = zip(keys.view(np.uint32).tolist(), counters.view(np.uint32), strict=True)
        found = [[cipher(tuple(key), tuple(c)) for c in each.T.tolist()] for key, each in pairs]
        return [dict.fromkeys(["primitive", "twin"], signed(x).T) for x in found]

    return compute


def folds(seeds, parts, index):
    paths = {"key": (), "array": (index,), **parts}
    return [{name: signed(fold(seeded(x), *each)) for name, each in paths.items()} for x in seeds]


def oracle(name):
    def draws(seeds, kind, shape):
        dtype = "float32" if name.endswith("float32") else "float64"
        return [{kind: draw(seeded(seed), kind, shape, dtype)} for seed in seeds]

    if name == "known-answers":
        return Oracle("Random123's published vectors", blocks(lambda *pair: PUBLISHED[pair]))
    if name in ("integers", "truncated-normal"):
        compute = integers if name == "integers" else truncated
        return Oracle("SciPy's quantiles, and Threefry-2x32 in Python integers", compute)
    compute = {"blocks": blocks(threefry), "fold": folds}.get(name, draws)
    return Oracle("Threefry-2x32 written out in Python integers", compute)
