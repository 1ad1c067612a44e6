from concurrent.futures import ThreadPoolExecutor

from pallas_lab.launch import link_state
from pallas_lab.launch.link_state import Trouble


def test_a_trouble_stays_visible_while_it_is_rewritten(tmp_path):
    connection_file = str(tmp_path / "kernel.json")
    troubles = [Trouble("reconnecting", f"{n} links are down.") for n in range(200)]
    link_state.record(connection_file, troubles[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [link_state.record(connection_file, t) for t in troubles])
        seen = set()
        while not writing.done():
            seen.add(link_state.read(connection_file))
    assert seen <= set(troubles)
    assert link_state.read(connection_file) == troubles[-1]


def test_a_folder_that_is_gone_does_not_stop_the_kernel(tmp_path):
    connection_file = str(tmp_path / "gone" / "kernel.json")
    link_state.record(connection_file, Trouble("lost", "The link is gone."))
    assert link_state.read(connection_file) is None
