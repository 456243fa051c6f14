"""The entry point: find all the errors and warnings of a manifest."""

from collections.abc import Sequence

from paceline.kubeflow.check.admission import admit
from paceline.kubeflow.check.warnings import find_warnings
from paceline.kubeflow.documents import Finding, KubeObject


def check_objects(objects: Sequence[KubeObject]) -> list[Finding]:
    """Return the findings in line order. This also fills in each object's `data`."""
    findings = [finding for each in objects for finding in admit(each)]
    findings += find_warnings(objects)
    # An error hides the warnings on its line, except on line 1, which may be a whole JSON file.
    refused = {finding.line for finding in findings if finding.severity == "error"} - {1}
    shown = [each for each in findings if each.severity == "error" or each.line not in refused]
    return sorted(dict.fromkeys(shown), key=lambda finding: finding.line)
