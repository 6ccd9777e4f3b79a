"""An operation on a file that is far larger than the bound holds no more than the bound."""

import numpy as np
import pytest
from relaying import Relay
from remote_states import MIB, encoded, run_python
from web_servers import serve

SIZE = 384 * MIB
BOUND = 256 * MIB
PEAK = """
def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
url = sys.argv[1]
state = {{f"w{{n}}": np.ones({size} // 16, "f4") for n in range(4)}} if {needs_state} else None
before = peak()
{call}
print(peak() - before)
"""


def growth(call, url):
    return int(run_python(PEAK.format(size=SIZE, call=call, needs_state="state" in call), url))


@pytest.fixture(scope="module")
def web():
    data = encoded(dict.fromkeys(("w0", "w1", "w2", "w3"), np.ones(SIZE // 16, "f4")))
    with Relay(serve({"a.safetensors": data})) as web:
        yield web


@pytest.mark.parametrize(
    ("call", "tensors"),
    [
        ("tk.load(url)", SIZE),
        ("tk.load_into(state, url)", 0),
        ("tk.verify(url)", 0),
        ("assert not tk.diff(url, url)", 0),
        ("tk.convert(url, open(os.devnull, 'wb'), format='torch')", 0),
    ],
)
def test_reading(web, call, tensors):
    assert growth(call, f"{web.endpoint}/a.safetensors") <= tensors + BOUND


@pytest.mark.server("any")
@pytest.mark.parametrize(
    "call",
    [
        "tk.convert({source!r}, url + 'a.pt')",
        "with tk.Checkpointer(url, snapshot='none') as run: run.save(1, state)",
    ],
)
def test_writing(web, bucket, use, call):
    """The server is slower than the source, so what is not sent yet would pile up."""
    use(bucket)
    assert growth(call.format(source=f"{web.endpoint}/a.safetensors"), bucket.url()) <= BOUND
