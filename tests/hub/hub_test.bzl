"""Tests on published models. They download, so only `./dev test //tests/hub` runs them."""

# What a user's download would see. With HOME, the models stay in the usual cache between runs.
_VARIABLES = [
    "CURL_CA_BUNDLE",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_OFFLINE",
    "HOME",
    "LOCKSTEP_PEER_ENV",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "XDG_CACHE_HOME",
] + [
    name
    for proxy in ["all_proxy", "http_proxy", "https_proxy", "no_proxy"]
    for name in [proxy, proxy.upper()]
]

def hub_test(name, **kwargs):
    native.cc_test(
        name = name,
        size = "large",
        env_inherit = _VARIABLES,
        tags = [
            "manual",
            "requires-network",
        ],
        **kwargs
    )
