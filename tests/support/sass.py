"""Follow the constants through a kernel's machine code, to where wgmma reads shared memory.

ptxas has been seen to build such an address from a register that holds something else.
"""

import re

_WORD = 2**32 - 1
_REGISTER = re.compile(r"(U?[RP])(\d+)")


def _instructions(sass):
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+) ?(.*?) ?;"
    return [
        (int(address, 16), bool(guard), opcode, operands.replace(".reuse", "").split(", "))
        for address, guard, opcode, operands in re.findall(pattern, sass)
    ]


def _after(register, count=1):
    kind, number = _REGISTER.fullmatch(register).groups()
    return f"{kind}{int(number) + count}"


def _results(opcode, operands, known):
    """What the instruction writes. It raises KeyError if that is no constant."""

    def value(text):
        if re.fullmatch(r"-?0x\w+", text):
            return int(text, 16) & _WORD
        return 0 if text in ("RZ", "URZ", "!UPT", "SR_CgaCtaId") else known[text]

    target, *sources = operands
    if opcode in ("MOV", "UMOV", "R2UR", "S2UR", "IMAD.U32", "IMAD.MOV.U32", "STL", "LDL"):
        return {target: value(sources[-1])}
    if opcode == "UIADD3.64":
        total = value(sources[0]) + (value(_after(sources[0])) << 32) + int(sources[1], 16)
        return {target: total & _WORD, _after(target): total >> 32 & _WORD}
    if opcode in ("UIADD3", "UIADD3.X"):
        carries = [sources.pop(0)] if sources[0].startswith("UP") else []
        total = sum(map(value, sources))
        return {target: total & _WORD} | dict.fromkeys(carries, total >> 32)
    if opcode == "ULEA" and len(sources) == 3:
        return {target: (value(sources[0]) << value(sources[2])) + value(sources[1]) & _WORD}
    if opcode == "USHF.R.U32.HI":
        return {target: value(sources[2]) >> value(sources[1])}
    if opcode == "USGXT.U32":
        return {target: value(sources[0]) % 2 ** value(sources[1])}
    if opcode == "ULOP3.LUT" and sources[2:4] in (["URZ", "0xc0"], ["URZ", "0xfc"]):
        left, right = value(sources[0]), value(sources[1])
        return {target: left & right if sources[3] == "0xc0" else left | right}
    raise KeyError(opcode)


def _step(guarded, opcode, operands, known):
    try:
        results = {} if guarded else _results(opcode, operands, known)
    except (KeyError, ValueError):
        results = {}
    written = operands[:1]
    if _REGISTER.fullmatch(operands[0]) and re.search(r"\.64$|WIDE", opcode):
        written.append(_after(operands[0]))
    return {name: value for name, value in known.items() if name not in written} | results


def wgmma_addresses(sass):
    """The shared memory address of each wgmma's second operand, or None if it is no constant."""
    code = _instructions(sass)
    place_of = {address: place for place, (address, *_) in enumerate(code)}
    before, waiting = {0: {}}, [0]
    while waiting:
        place = waiting.pop()
        _, guarded, opcode, operands = code[place]
        known = _step(guarded, opcode, operands, before[place])
        ends = opcode in ("BRA", "EXIT") and not guarded and len(operands) == 1
        targets = [] if ends or place + 1 == len(code) else [place + 1]
        if opcode.startswith("BRA"):
            targets.append(place_of[int(operands[-1], 16)])
        for target in targets:
            agreed = dict(known.items() & before.get(target, known).items())
            if agreed != before.get(target):
                before[target] = agreed
                waiting.append(target)
    addresses = []
    for place, (_, _, opcode, operands) in enumerate(code):
        if opcode.startswith("HGMMA"):
            first = re.search(r"gdesc\[(\w+)\]", " ".join(operands))[1]
            low, high = (before[place].get(_after(first, count)) for count in (2, 3))
            addresses.append(None if None in (low, high) else low % 2**14 * 16)
    return addresses
