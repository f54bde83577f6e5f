"""Follow the constants through a kernel's machine code, to where wgmma reads shared memory.

ptxas has been seen to build such an address from a register that holds something else.
"""

import operator
import re

_WORD = 2**32 - 1
_REGISTER = re.compile(r"(U?[RP])(\d+)")
_LOGIC = {"0xc0": operator.and_, "0xfc": operator.or_, "0x3c": operator.xor}
_PREDICATE = re.compile(r"U?P\d")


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
        return 0 if text in ("RZ", "URZ", "!PT", "!UPT", "SR_CgaCtaId") else known[text]

    def pair(text):
        if _REGISTER.fullmatch(text):
            return value(text) + (value(_after(text)) << 32)
        return 0 if text == "URZ" else int(text, 16)

    # A uniform register's instructions have a U in front of an ordinary register's.
    (target, *sources), opcode = operands, opcode.removeprefix("U")
    if opcode in ("MOV", "R2UR", "S2R", "S2UR", "STL", "LDL"):
        return {target: value(sources[-1])}
    if opcode == "CS2R" and sources == ["SRZ"]:
        return {target: 0, _after(target): 0}
    if opcode in ("IMAD.U32", "IMAD.MOV.U32"):
        return {target: value(sources[0]) * value(sources[1]) + value(sources[2]) & _WORD}
    if opcode == "IADD3.64":
        total = sum(map(pair, sources))
        return {target: total & _WORD, _after(target): total >> 32 & _WORD}
    if opcode in ("IADD3", "IADD3.X", "VIADD"):
        carries = [sources.pop(0)] if _PREDICATE.fullmatch(sources[0]) else []
        total = sum(map(value, sources))
        return {target: total & _WORD} | dict.fromkeys(carries, total >> 32)
    if opcode == "IMAD.X":
        return {target: value(sources[0]) * value(sources[1]) + sum(map(value, sources[2:]))}
    if opcode == "LEA" and len(sources) == 3:
        return {target: (value(sources[0]) << value(sources[2])) + value(sources[1]) & _WORD}
    if opcode == "SHF.R.U32.HI":
        return {target: value(sources[2]) >> value(sources[1])}
    if opcode == "SGXT.U32":
        return {target: value(sources[0]) % 2 ** value(sources[1])}
    if opcode == "LOP3.LUT" and sources[2] in ("RZ", "URZ"):
        return {target: _LOGIC[sources[3]](value(sources[0]), value(sources[1]))}
    raise KeyError(opcode)


def _registers_written(opcode):
    if product := re.match(r"HGMMA\.64x(\d+)", opcode):
        return int(product[1]) // 2
    if re.search(r"\.128|^HMMA|^LDSM.*\.4", opcode):
        return 4
    return 2 if re.search(r"\.64|WIDE|^CS2R|^LDSM.*\.2", opcode) else 1


def _step(guarded, opcode, operands, known):
    try:
        results = {} if guarded else _results(opcode, operands, known)
    except (KeyError, ValueError):
        results = {}
    written = [operands[0], *filter(_PREDICATE.fullmatch, operands[1:2])]
    if _REGISTER.fullmatch(operands[0]):
        written += [_after(operands[0], n) for n in range(1, _registers_written(opcode))]
    return {name: value for name, value in known.items() if name not in written} | results


def wgmma_addresses(sass):
    """The shared memory address of each wgmma's second operand, or None if it is no constant."""
    code = _instructions(sass)
    place_of = {address: place for place, (address, *_) in enumerate(code)}
    before, waiting = {0: {}}, [0] if code else []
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
