from agnostic_conformance._case import Case

CASES: list[Case] = []
