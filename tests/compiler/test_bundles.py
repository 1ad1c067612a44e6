import pytest

from pallas_lab.compiler import bundles, dumps, service
from tests.compiler.samples import compiled, double

DUMP = """= control target key start
LB: loop body
= control target key end

     0   :  { %v1_v0 = vld [vmem:[#allocation2] sm:$0xff] /* loc("/a/caf\\C3\\A9.py":3:4 to :9) */ }
   0x1 LB: > { %5 = vexp2.f32 %v1_v0  ;;  %s9_s1 = sphi %s2_s1, %s3_s1 /* phi copy */ }
   0x2   : > { %7 = dma.hbm_to_vmem /*hbm=*/%s1, /*size_in_granules=*/8 /* a comment
that spans { lines } */ } /* End region 4 */
   0x3   : > { %8 = vst [vmem:[#allocation9_spill] sm:$0xff] /*vst_source=*/%v1_v0 }
   0x4 PF:  { %v6_v1 = vpop.erf %5 /* loc("/a/k.py":4:4 to :9) */ }
   0x5   :  {} /* exit bundle */
"""


def test_bundles():
    parsed = bundles.parse_bundles(DUMP)
    assert [(b.address, b.label, b.depth, len(b.instructions)) for b in parsed] == [
        *((0, "", 0, 1), (1, "LB", 1, 2), (2, "", 1, 1), (3, "", 1, 1), (4, "PF", 0, 1)),
        (5, "", 0, 0),
    ]
    every = [i for bundle in parsed for i in bundle.instructions]
    assert [(i.opcode, i.unit, i.file, i.line, i.inferred) for i in every] == [
        ("vld", "load", "/a/café.py", 3, False),
        ("vexp2.f32", "vector", "/a/k.py", 4, True),
        ("sphi", "", "", 0, False),
        ("dma.hbm_to_vmem", "dma", "", 0, False),
        ("vst", "store", "/a/café.py", 3, True),
        ("vpop.erf", "vector", "/a/k.py", 4, False),
    ]
    assert every[3].text.endswith("/*size_in_granules=*/8") and every[4].is_spill


def test_utilization():
    text = "== CAPACTIY:\nMXU, SALU\n    4     2\n== UTILIZATION:\n4 0\n0 1\n"
    assert bundles.parse_utilization(text).mean == {"MXU": 0.5, "SALU": 0.25}
    with pytest.raises(bundles.UnreadableDump):
        bundles.parse_utilization(text + "1\n")


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("panel", "pattern"),
    [
        ("bundles", "llo/*final_bundles.txt"),
        ("utilization", "llo/*utilization.txt"),
        ("mosaic", "mosaic/*"),
    ],
)
def test_an_unknown_format_loses_only_its_panel(monkeypatch, panel, pattern):
    collect = dumps.collect

    def spoil(folder, *rest):
        for path in folder.glob(pattern):
            path.write_bytes(b"\xff a format from the future")
        return collect(folder, *rest)

    monkeypatch.setattr(dumps, "collect", spoil)
    service.clear_cache()
    try:
        report = compiled(double)
    finally:
        service.clear_cache()
    [kernel] = report.kernels
    assert report.ok and list(kernel.missing) == [panel]
    assert kernel.missing[panel] in repr(report)
    assert report._view().content().data["kernels"][0]["missing"] == kernel.missing
    assert report._view().png()


@pytest.mark.libtpu
def test_an_oversized_dump_is_left_out(monkeypatch):
    monkeypatch.setattr(dumps, "MAX_FILE_BYTES", 10)
    service.clear_cache()
    try:
        report = compiled(double)
    finally:
        service.clear_cache()
    assert report.ok and "was left out" in report.kernels[0].missing["bundles"]
