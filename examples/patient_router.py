"""A router of your own: at least two actions, then more while the edits stay large.

prisme eval RUN/seed-1/prisme --plugin examples/patient_router.py --router patient \
    --run RUN --name patient
"""

from typing import Any

from torch import Tensor

from prisme_hf import Router, register_router


class PatientRouter(Router):
    def acts(self, workspace: Any) -> Tensor | None:
        if workspace.step < 2:
            return None
        return workspace.last_edit.norm(dim=-1) > 0.5 * workspace.total.norm(dim=-1)


register_router("patient", PatientRouter)
