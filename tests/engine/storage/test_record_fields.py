"""Records that are built by position get each value in the field of the same name."""

from types import SimpleNamespace

from msgspec import structs

from gridtui.core.model import NodeLocation
from gridtui.engine.storage.schema import AttemptRecord, build_attempt_record


def test_attempt_record_has_each_attribute_under_its_own_name():
    expected = {name: name for name in AttemptRecord.__struct_fields__} | {"ended_at": None}
    attempt = SimpleNamespace(**expected | {"location": NodeLocation("location")})
    assert structs.asdict(build_attempt_record(attempt)) == expected
