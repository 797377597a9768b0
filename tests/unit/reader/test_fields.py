"""Checks how the keyed values of a block are read, on bytes written by hand."""

import pickle

import pytest

from nccl_prof.reader.fields import Fields, fields_of

# A field begins with twice its key, plus 1 if its value is bytes. Integers are zigzag-coded.
HOST, PID = bytes([2 * 6 + 1]), bytes([2 * 8])


def test_a_value_of_the_wrong_type_is_missing():
    fields = Fields(HOST + b"\x02ab" + PID + b"\x06")
    assert (fields.text("host"), fields.small("pid")) == ("ab", 3)
    assert (fields.number("host"), fields.text("pid"), fields.count("host")) == (None, None, 0)


def test_a_block_that_is_cut_short_has_no_values():
    assert not Fields(PID + b"\x06" + HOST + b"\x09ab")


def test_the_last_of_two_values_counts():
    assert Fields(PID + b"\x02" + PID + b"\x04").number("pid") == 2


def test_bytes_that_are_not_text_are_replaced():
    assert Fields(HOST + b"\x04a\0\xffb").text("host") == "a\ufffd\ufffdb"


@pytest.mark.parametrize(
    ("value", "token", "number", "small", "count"),
    [
        (-1, 2**64 - 1, -1, None, 0),
        (2**31, 2**31, 2**31, None, 2**31),
        (2**61, 2**61, None, None, 0),
        (2**64 + 5, None, None, None, 0),
    ],
)
def test_each_reader_has_its_range(value, token, number, small, count):
    fields = pickle.loads(pickle.dumps(fields_of(pid=value)))
    found = [getattr(fields, name)("pid") for name in ("token", "number", "small", "count")]
    assert found == [token, number, small, count]
