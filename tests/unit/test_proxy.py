from pyinfra_kubevirt import Settings, proxy


def for_apt(repository, *no_proxy):
    settings = Settings(http_proxy="http://proxy.invalid:3128", no_proxy=no_proxy)
    return proxy.apt_exports(settings, repository)


def test_apt_gets_exceptions_in_the_only_form_that_it_reads():
    exports = for_apt("https://192.0.2.7:8443/deb/", "*.corp.invalid", "192.0.2.0/24")
    assert exports.endswith(",.corp.invalid,192.0.2.0/24,192.0.2.7\n")
    assert "far.invalid" not in for_apt("https://far.invalid/", "*.corp.invalid")
    assert for_apt("https://far.invalid/", "*") == ""
