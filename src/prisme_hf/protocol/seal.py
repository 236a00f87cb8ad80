"""The protocol's life: draft, frozen, unsealed.

This guards a procedure and keeps no secret: the generators are public. It makes a look at test
data a deliberate act, and leaves a record of it. Callers hand in the hashes of their own inputs.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..errors import PrismeError
from ..resources import bundled
from ..storage import FORMAT, exclusive, read_json, write_json, write_text
from ..terminal import printable

PREREGISTRATION = "preregistration.md"
MANIFEST = "locked_test_manifest.json"
DEVIATIONS = "deviations.md"
ACCESS_LOG = "test_access.jsonl"
LOCK_WAIT_SECONDS = 60


class SealedError(PrismeError):
    """Test data was asked for while the protocol forbids it."""


class Protocol:
    """A protocol folder: the one named, else $PRISME_PROTOCOL, else ./protocol."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(folder or os.environ.get("PRISME_PROTOCOL") or "protocol")
        self._purpose: Mapping[str, Any] | None = None
        self._relied_on: Mapping[str, str] = {}
        self._systems: Mapping[str, str] = {}

    def reading_for(
        self,
        purpose: Mapping[str, Any],
        relied_on: Mapping[str, str] | None = None,
        systems: Mapping[str, str] | None = None,
    ) -> "Protocol":
        """The same protocol, whose every read logs `purpose` and checks `relied_on` too.

        So it does `systems`. One that the unsealing did not fix is fixed by its first read.
        """
        protocol = Protocol(self.folder)
        protocol._purpose = purpose
        protocol._relied_on = relied_on or {}
        protocol._systems = systems or {}
        return protocol

    def read(self) -> dict[str, Any]:
        """The manifest. A folder without one is a draft."""
        draft: dict[str, Any] = {"frozen_at": None, "unsealed_at": None, "run": None}
        draft |= {"hashes": {}, "systems": {}, "deviations": []}
        return draft | (
            read_json(self.folder / MANIFEST) if (self.folder / MANIFEST).exists() else {}
        )

    @property
    def state(self) -> str:
        manifest = self.read()
        if manifest["unsealed_at"]:
            return "unsealed"
        return "frozen" if manifest["frozen_at"] else "draft"

    def describe(self) -> list[str]:
        manifest = self.read()
        log = self.folder / ACCESS_LOG
        is_open = self.state == "unsealed"
        lines = [f"{self.folder}: {self.state}" + ("" if is_open else "; test data is sealed")]
        lines += [
            f"{e} at {manifest[f'{e}_at']}" for e in ("frozen", "unsealed") if manifest[f"{e}_at"]
        ]
        hashes = manifest["hashes"] | manifest["systems"]
        lines += [f"{digest[:12]}  {name}" for name, digest in hashes.items()]
        lines += [f"deviation at {d['time']}: {d['reason']}" for d in manifest["deviations"]]
        if manifest["frozen_at"] and self.changes({}):
            lines.append("the pre-registration has changed, and no deviation records it")
        if log.exists():
            lines.append(f"{len(log.read_bytes().splitlines())} reads of test data are in {log}")
        return lines

    @property
    def run(self) -> Path | None:
        """The run folder that was frozen, if one was."""
        relative = self.read()["run"]
        return relative and (self.folder.resolve() / relative).resolve()

    def freeze(self, hashes: Mapping[str, str], run: Path | None = None) -> None:
        """Fix the pre-registration and `hashes`. A new folder starts from the shipped draft."""
        with exclusive(self.folder, LOCK_WAIT_SECONDS):
            manifest = self.read()
            if manifest["frozen_at"]:
                raise PrismeError(
                    f"{self.folder} was frozen at {manifest['frozen_at']}; "
                    "record a change with `prisme protocol deviate`"
                )
            for name in (PREREGISTRATION, DEVIATIONS):
                if not (self.folder / name).exists():
                    write_text(self.folder / name, (bundled("protocol") / name).read_text("utf-8"))
            frozen = {"frozen_at": _now(), "hashes": self._with_preregistration(hashes)}
            manifest["run"] = run and os.path.relpath(run.resolve(), self.folder.resolve())
            write_json(self.folder / MANIFEST, manifest | frozen)

    def unseal(self, systems: Mapping[str, str] | None = None) -> None:
        """Open the test data, and fix the hashes of the `systems` that have been trained."""
        self._require_frozen("unsealing")
        with exclusive(self.folder, LOCK_WAIT_SECONDS):
            manifest = self.read()
            if manifest["unsealed_at"]:
                raise PrismeError(
                    f"{self.folder} was already unsealed, at {manifest['unsealed_at']}"
                )
            self._require_unchanged({})
            write_json(
                self.folder / MANIFEST,
                manifest | {"unsealed_at": _now(), "systems": dict(systems or {})},
            )

    def deviate(self, reason: str, hashes: Mapping[str, str]) -> list[str]:
        """Accept the present pre-registration and `hashes`, and return what changed."""
        self._require_frozen("a deviation")
        reason = printable(" ".join(reason.split()))
        if not reason:
            raise PrismeError("a deviation needs a reason")
        with exclusive(self.folder, LOCK_WAIT_SECONDS):
            manifest = self.read()
            changes = self.changes(hashes)
            time = _now()
            manifest["deviations"].append({"time": time, "reason": reason, "hashes": changes})
            # The text goes first: a crash in between leaves the lock closed, not a change unlisted.
            with (self.folder / DEVIATIONS).open("a", encoding="utf-8") as record:
                changed = ", ".join(changes) or "no hashed input"
                record.write(f"\n## {time}\n\nChanged: {changed}\n\nReason:\n\n    {reason}\n")
            write_json(self.folder / MANIFEST, manifest)
        return list(changes)

    def accepted(self) -> dict[str, str]:
        """The hashes of the freeze and the unsealing, as deviations have changed them."""
        manifest = self.read()
        accepted = manifest["hashes"] | manifest["systems"]
        for deviation in manifest["deviations"]:
            accepted |= deviation["hashes"]
        return accepted

    def changes(self, hashes: Mapping[str, str]) -> dict[str, str]:
        """Those of `hashes` and the pre-registration that no freeze or deviation covers."""
        accepted = self.accepted()
        present = self._with_preregistration(hashes)
        return {name: digest for name, digest in present.items() if accepted.get(name) != digest}

    def require_unsealed(self, what: str) -> None:
        if self.state != "unsealed":
            raise SealedError(
                f"{what} is sealed. To unseal it, run `prisme protocol freeze CONFIG` and then "
                f"`prisme protocol unseal`, both with --protocol {self.folder}"
            )

    def authorise(self, what: str, digest: str) -> None:
        """The one door to test data: refuse, or log the read along with what it will score."""
        self.require_unsealed(what)
        hashes = {what: digest, **self._relied_on}
        with exclusive(self.folder, LOCK_WAIT_SECONDS):
            accepted = self.accepted()
            new = {name: digest for name, digest in self._systems.items() if name not in accepted}
            hashes |= {name: digest for name, digest in self._systems.items() if name in accepted}
            self._require_unchanged(hashes)
            if new:
                manifest = self.read()
                manifest["systems"] |= new
                write_json(self.folder / MANIFEST, manifest)
            entry = {"format": FORMAT, "time": _now(), "read": what, "hashes": hashes}
            entry |= {"scored": self._purpose, "fixed_by_this_read": new}
            with (self.folder / ACCESS_LOG).open("a") as log:
                log.write(json.dumps(entry) + "\n")

    def _require_frozen(self, action: str) -> None:
        if self.state == "draft":
            raise PrismeError(
                f"{action} needs a frozen protocol; run `prisme protocol freeze` first"
            )

    def _require_unchanged(self, hashes: Mapping[str, str]) -> None:
        if changed := self.changes(hashes):
            raise SealedError(
                f"not as frozen: {', '.join(changed)}. Undo the change, or record it with "
                f"`prisme protocol deviate CONFIG --reason TEXT --protocol {self.folder}`"
            )

    def _with_preregistration(self, hashes: Mapping[str, str]) -> dict[str, str]:
        # A checkout with other line endings holds the same text.
        text = (self.folder / PREREGISTRATION).read_bytes().replace(b"\r\n", b"\n")
        return {"preregistration": hashlib.sha256(text).hexdigest(), **hashes}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
