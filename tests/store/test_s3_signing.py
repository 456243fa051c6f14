import calendar
import time

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials as TheirCredentials
from hypothesis import given
from hypothesis import strategies as st

from paceline.store.s3 import Credentials, signed_headers, target_of

TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=12)


@given(TEXT, st.dictionaries(TEXT.filter(bool), TEXT, max_size=3), st.binary(), st.booleans())
def test_signatures_are_those_of_botocore(key, query, body, has_token):
    keys = ("dummy-id", "dummy-key", "dummy-token" if has_token else None)
    target = target_of(f"/bucket/{key}", query)
    theirs = AWSRequest("PUT", f"https://store.test:9000{target}", data=body)
    S3SigV4Auth(TheirCredentials(*keys), "s3", "eu-1").add_auth(theirs)
    now = calendar.timegm(time.strptime(theirs.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ"))
    ours = signed_headers("PUT", "store.test:9000", target, body, Credentials(*keys), "eu-1", now)
    assert ours["authorization"] == theirs.headers["Authorization"]
