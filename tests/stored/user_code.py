"""A user's transforms and datasets. Stored states and cache keys hold these names, so none may move or change."""


def _ids(record, offset):
    return {"input_ids": [int(word[1:]) + offset for word in record["text"].split()] + [1]}


class WordNumbers:
    def __init__(self, offset=4):
        self.offset = offset

    def __call__(self, record):
        return _ids(record, self.offset)

    def fingerprint(self):
        return f"word numbers from {self.offset}"


def word_numbers(record):
    return _ids(record, 4)


def shifted_word_numbers(record, offset):
    return _ids(record, offset)


class Counting:
    vocab_size = 40

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"input_ids": [(index + step) % 40 for step in range(2 + index * 7 % 29)]}


class CountingWithLengths(Counting):
    @property
    def lengths(self):
        return [len(self[index]["input_ids"]) for index in range(len(self))]


def counting(with_lengths, path=None, split=None):
    return CountingWithLengths() if with_lengths else Counting()
