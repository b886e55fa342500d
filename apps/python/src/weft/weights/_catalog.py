"""What all ranks of a publisher hold together, and whether a reader's model fits that."""

from collections.abc import Hashable, Sequence

from ._errors import Mismatch
from ._layout import Layout
from ._state import Description, Kind


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")


class Catalog:
    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.kinds: dict[str, Kind] = {}
        places: dict[str, list[Hashable]] = {}
        for rank, layout in enumerate(layouts):
            for name, kind in layout.kinds.items():
                if (first := self.kinds.setdefault(name, kind)) != kind:
                    raise Mismatch(
                        f'rank {rank} published "{name}" as {kind.dtype} of the shape {kind.shape}, and another '
                        f"as {first.dtype} of the shape {first.shape}. Describe a slice with split or Part."
                    )
                places.setdefault(name, []).extend((rank, *piece[1:]) for piece in layout.by_name[name])
        firsts: dict[Hashable, str] = {}
        self.main_names = {
            name: firsts.setdefault((self.kinds[name], *places[name]) if places[name] else name, name)
            for name in sorted(self.kinds)
        }
        """Tied weights have one."""

    def match(self, model: Description, *, strict: bool, cast: bool) -> Description:
        """The model's slabs that are to be filled, under their main names and with the published dtypes."""
        common = [name for name in model.kinds if name in self.kinds]
        slabs = [slab._replace(name=self.main_names[slab.name]) for slab in model.slabs if slab.name in self.kinds]
        faults = []
        if strict or not common:
            filled, taken = {slab.memory for slab in slabs}, {self.main_names[name] for name in common}
            tied = {slab.name for slab in model.slabs if slab.memory in filled}
            if missing := [f'"{name}"' for name in model.kinds if name not in self.kinds and name not in tied]:
                faults.append(f"Not published: {_some(missing)}.")
            if extra := [f'"{name}"' for name in self.kinds if self.main_names[name] not in taken]:
                faults.append(f"Not in the model: {_some(extra)}.")
            if faults and common:
                faults.append("A Reader with strict=False passes over these.")
        shapes, dtypes = [], []
        for name in common:
            here, there = model.kinds[name], self.kinds[name]
            if here.shape != there.shape:
                shapes.append(f'"{name}" is {here.shape} here and {there.shape} there')
            may_cast = cast and here.dtype.is_floating_point and there.dtype.is_floating_point
            if here.dtype != there.dtype and not may_cast:
                dtypes.append(f'"{name}" is {here.dtype} here and {there.dtype} there')
        if shapes:
            faults.append(f"Shapes differ: {_some(shapes)}. Describe a slice with split or Part.")
        if dtypes:
            faults.append(
                f"Dtypes differ: {_some(dtypes)}. To convert floating point, give the Publisher a dtype, or the Reader "
                "cast=True."
            )
        if faults:
            raise Mismatch(f"the model does not fit what was published, so nothing was written. {' '.join(faults)}")
        slabs.sort(key=lambda slab: (slab.name, slab.box))
        return Description({slab.name: self.kinds[slab.name] for slab in slabs}, slabs, model.devices)
