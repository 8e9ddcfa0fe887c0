"""Random scalar functions that mean the same as Python and as kernels, which makes Python their reference."""

import random


def generate(seed, scale=1):
    """The source of `function(a, b, c)`. Its terms are multiplied by `scale`, and are otherwise small."""
    chooser, loops = random.Random(seed), iter(range(1000))
    pick = chooser.choice

    def term(counters):
        return pick(["a", "b", "c", "2", "-1", *counters, *counters])

    def test(counters):
        relation = pick(["<", ">", "==", "!=", ">="])
        simple = f"{pick([term(counters), 'x', 'y'])} {relation} {term(counters)}"
        return pick(
            [simple, simple, simple, f"{simple} {pick(['and', 'or'])} not {term(counters)} > 0", "True", "0"]
        )

    def block(depth, counters, in_loop):
        lines = [
            line
            for _ in range(chooser.randint(1, 2 if depth else 3))
            for line in statement(depth, counters, in_loop)
        ]
        if chooser.random() < 0.3 and depth:
            lines.append(pick([f"return x - {term(counters)}", *["break", "continue"] * 2 * in_loop]))
        return ["    " + line for line in lines]

    def statement(depth, counters, in_loop):
        kind = pick(["assign", "assign", "if", "if", "for", "unrolled", "while"] if depth < 3 else ["assign"])
        scaled, i = f"{term(counters)} * a * {scale}", f"i{next(loops)}"
        if kind == "assign":
            forms = [
                f"x += {scaled}",
                f"y -= {scaled}",
                "x, y = y, x",
                f"y = {scaled} if {test(counters)} else x",
            ]
            return [pick([*forms, f"y = {pick([0, 5])}", f"x = max(x, {scaled})"])]
        if kind == "if":
            lines = [f"if {test(counters)}:", *block(depth + 1, counters, in_loop)]
            for header in pick(
                [[], ["else:"], [f"elif {test(counters)}:"], [f"elif {test(counters)}:", "else:"]]
            ):
                lines += [header, *block(depth + 1, counters, in_loop)]
            return lines
        body = block(depth + 1, [*counters, i], in_loop=True)
        if kind == "while":
            endless = [f"{i} = 0", "while True:", f"    {i} += 1", f"    if {i} > c: break"]
            return pick([endless, [f"{i} = 0", f"while {i} < b:", f"    {i} += 1"]]) + body
        if kind == "unrolled":
            return [f"for {i} in {pick(['static_range(2)', '(3, b)', 'static_range(0)'])}:", *body]
        bounds = pick(["b", "3", "a, c", "c, a, -1", "b, -2, c * 2 - 1", "4, b, -2"])
        return [f"{i} = 9", f"for {i} in range({bounds}):", *body, f"x += {i}"]

    return "\n".join(
        ["def function(a, b, c):", "    x = y = 0", *block(0, [], False), "    return x + y * 3\n"]
    )
