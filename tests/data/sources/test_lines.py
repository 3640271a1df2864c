import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_packing.data.sources.records import parse
from torchtitan_packing.data.sources.text_formats import _split_lines


@given(
    st.lists(st.tuples(st.text("ab\x0c\x85", max_size=3), st.sampled_from(["\n", "\r", "\r\n"]))),
    st.booleans(),
)
def test_lines_end_as_in_a_text_stream_wherever_a_read_stops(lines, unended):
    text = "".join(body + end for body, end in lines) + "a" * unended
    found = _split_lines(io.BytesIO(text.encode("latin-1")), 6)
    assert [line.decode("latin-1") for line in found] == list(io.StringIO(text, newline=""))


@pytest.mark.parametrize(
    "value", [r'"\ud800"', r'"\ud83d\ude42\u0000"', "1" * 40, "-0.0", "1e400", "NaN", "0.1", '1, "a": 2']
)
def test_a_record_has_the_values_that_json_gives(value):
    line = f'{{"a": {value}}}\r\n'
    assert repr(parse(line.encode())) == repr(json.loads(line))
