"""Awkward values for the random sequences."""

NAMES = [
    "a",
    "A",
    "7",
    "007",
    "a b",
    "a/b",
    "../a",
    "a+b&c=d",
    "50%2F",
    "é",
    "e\u0301",
    "名🙂",
    '"\\',
]
TEXTS = [
    "",
    "red fox",
    "Red  Fox\n",
    "naïve 狐 🦊",
    "write to ana@example.com",
    '{"looks": "like JSON"}',
    "tab\t, nul\0, separator\u2028",
    r"\u0000 spelled out",
]
NUMBERS = [0, 1, 1.0, -0.0, 0.1, -7, 2**53 + 1, 1e300, 5e-324, 1.5e-7]
# Chroma parses these to a neighbouring float.
NUMBERS += [0.9053414454163471, 1776254618.6536167]
FIELDS = ["text", "n", "a b", "é"]
TAGS = ["x", "y", "z"]


def scalar(random):
    return random.choice(random.choice([TEXTS, NUMBERS, [True, False], [random.random()]]))


def nested(random, depth=2):
    """Any JSON."""
    match random.randrange(6 if depth else 4):
        case 0:
            return None
        case 4:
            return [nested(random, depth - 1) for _ in range(random.randrange(3))]
        case 5:
            return {key: nested(random, depth - 1) for key in some(random, FIELDS, least=0)}
    return scalar(random)


def record(random, value=nested):
    """An object, with a tag for filters to find."""
    fields = {key: value(random) for key in some(random, FIELDS, least=0)}
    return fields | {"tag": random.choice(TAGS)}


def vector(random):
    return [random.uniform(-1, 1) for _ in range(3)]


def some(random, choices, least=1, most=4):
    """A few of them, now and then with one twice."""
    chosen = random.sample(choices, random.randint(least, min(most, len(choices))))
    return chosen + chosen[:1] if random.random() < 0.15 else chosen


def maybe(random, **options):
    return {name: value for name, value in options.items() if random.random() < 0.5}
