"""Numbered records for pairs, turns and fields. With a token a byte, only the fifth is too long for a row of 256."""

KINDS = {"pairs": ["preference"], "turns": ["chat", "data.train_on=each_turn"], "fields": ["chat"]}


def group_records(kind, count=24):
    records = []
    for number in range(1, count + 1):
        question = {"role": "user", "content": f"Tide {number}?" + " Say." * (number % 5)}
        good, bad = (
            {"role": "assistant", "content": word + "!" * (300 if number == 5 else number % 7)}
            for word in ("High", "No")
        )
        pair = {"prompt": [question], "chosen": [good], "rejected": [bad]}
        talk = {"messages": [question, good, {"role": "user", "content": "So?"}, bad]}
        records.append((pair if kind == "pairs" else talk) | {"number": number})
    return records
