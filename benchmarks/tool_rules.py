"""The 1,000 tool rules under which the guard and the proxy are measured."""

GROUPS = ["team1", "staff"]
"""The caller's."""


def with_conditions(rules):
    """Give 100 of the rules a condition. One of those is for the tool `add` and its caller, and is judged each time."""
    condition = {"unless": ["text like Buy*"]}
    for_add = {"pattern": "add", "verdict": "deny", "groups": ["staff"], "when": ["text = Sell everything"]}
    return [*rules[:900], for_add, *(rule | condition for rule in rules[901:])]


def thousand_rules(*, limited=True):
    """Names, globs and classes, for groups and for clients. Two allow the tool `add`, and one may limit it."""
    rules = [
        {"pattern": "add", "verdict": "allow", "groups": ["staff"]},
        {"pattern": "class:write", "verdict": "allow", "except_groups": ["interns"]},
        {"pattern": "a*" if limited else "search_*", "per_minute": 100_000},
    ]
    for number in range(len(rules), 1000):
        pattern = (f"tool_{number}", f"area{number}_*", "class:write")[number % 3]
        whom = {"groups": [f"team{number}"]} if number % 2 else {"clients": [f"client{number}"]}
        rules.append({"pattern": pattern, "verdict": "deny"} | (whom if pattern == "class:write" or number % 5 else {}))
    return rules
