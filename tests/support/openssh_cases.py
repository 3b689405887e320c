"""Client and server configurations of SSH, each with the result of a login by OpenSSH."""

import subprocess
from base64 import b64encode

import pytest

from tests.support.ssh_client import (
    override_ssh_config,
)
from tests.support.ssh_server import generate_key, read_public_key

CASES = []


def register_case(expected_error=None, *, paramiko=True, sshd_options=()):
    """Register the decorated function, which configures an SshServer, as a test case.

    Args:
        expected_error: The error's kind and a pattern for its message, or None if login succeeds.
        paramiko: Whether paramiko supports the configuration.
        sshd_options: Lines for sshd_config.
    """

    def register_function(configure):
        CASES.append(
            pytest.param(configure, expected_error, paramiko, sshd_options, id=configure.__name__)
        )

    return register_function


def write_known_hosts(sshd, *lines):
    name = f"[127.0.0.1]:{sshd.port}"
    key = read_public_key(sshd.host_key_path)
    sshd.known_hosts_path.write_text(
        "".join(line.format(name=name, key=key) + "\n" for line in lines)
    )


def generate_other_key(sshd, key_type="ed25519", *options):
    return generate_key(sshd.directory / "other", key_type, *options)


def use_identity(sshd, key):
    sshd.authorized_keys_path.write_text(read_public_key(key) + "\n")
    override_ssh_config(sshd, f"IdentityFile {key}", removed_keywords=["IdentityFile"])


def restart_with_option(sshd, line):
    sshd.stop()
    with (sshd.directory / "sshd_config").open("a") as config_file:
        config_file.write(line + "\n")
    sshd.start()


def add_rsa_host_key(sshd):
    key = generate_other_key(sshd, "rsa", "-b", "1024")
    restart_with_option(sshd, f"HostKey {key}")
    write_known_hosts(sshd, "{name} " + read_public_key(key))


def sign_certificate(sshd, key, *options):
    authority = generate_key(sshd.directory / "authority")
    subprocess.run(["ssh-keygen", "-qs", authority, "-I", "id", *options, key], check=True)
    return read_public_key(authority)


def use_host_certificate(sshd, principal):
    authority = sign_certificate(sshd, sshd.host_key_path, "-h", "-n", principal)
    restart_with_option(sshd, f"HostCertificate {sshd.host_key_path}-cert.pub")
    write_known_hosts(sshd, f"@cert-authority * {authority}")


def use_user_certificate(sshd, *options):
    authority = sign_certificate(sshd, sshd.identity_path, "-n", sshd.user, *options)
    sshd.authorized_keys_path.write_text(f"cert-authority {authority}\n")


UNKNOWN_KEY_ERROR = ("host-key", "not known")
CHANGED_KEY_ERROR = ("host-key", "has changed")
LOGIN_ERROR = ("login", "rejected")


@register_case()
def set_up_hashed_name(sshd):
    subprocess.run(["ssh-keygen", "-Hf", sshd.known_hosts_path], check=True, capture_output=True)


@register_case()
def set_up_wildcard(sshd):
    write_known_hosts(sshd, "[127.0.0.?]:* {key}")


@register_case(UNKNOWN_KEY_ERROR)
def set_up_negated_wildcard(sshd):
    write_known_hosts(sshd, "*:*,!{name} {key}")


@register_case()
def set_up_key_listed_without_port(sshd):
    write_known_hosts(sshd, "127.0.0.1 {key}")


@register_case(UNKNOWN_KEY_ERROR)
def set_up_key_listed_for_another_port(sshd):
    write_known_hosts(sshd, "[127.0.0.1]:1 {key}")


@register_case()
def set_up_malformed_known_hosts_lines(sshd):
    write_known_hosts(
        sshd, "# é\r", "\r", "junk", "{name} ssh-ed25519 !!!", "  {name}\t{key} note\r"
    )


@register_case()
def set_up_old_and_new_key(sshd):
    write_known_hosts(sshd, "{name} " + read_public_key(generate_other_key(sshd)), "{name} {key}")


@register_case()
def set_up_second_user_file(sshd):
    override_ssh_config(sshd, f"UserKnownHostsFile {sshd.directory}/absent {sshd.known_hosts_path}")


@register_case()
def set_up_global_file(sshd):
    override_ssh_config(
        sshd, "UserKnownHostsFile /dev/null", f"GlobalKnownHostsFile {sshd.known_hosts_path}"
    )


@register_case(paramiko=False)
def set_up_known_hosts_with_a_space_in_its_name(sshd):
    override_ssh_config(
        sshd, f'UserKnownHostsFile "{sshd.known_hosts_path.rename(sshd.directory / "a b")}"'
    )


@register_case()
def set_up_alias(sshd):
    write_known_hosts(sshd, "pool {key}")
    override_ssh_config(sshd, "HostKeyAlias pool")


@register_case(UNKNOWN_KEY_ERROR)
def set_up_alias_not_listed(sshd):
    override_ssh_config(sshd, "HostKeyAlias pool")


@register_case()
def set_up_only_less_preferred_key_type_is_known(sshd):
    add_rsa_host_key(sshd)


@register_case(("host-key", "shorter"), paramiko=False)
def set_up_host_key_too_short(sshd):
    add_rsa_host_key(sshd)
    override_ssh_config(sshd, "RequiredRSASize 2048")


@register_case(LOGIN_ERROR, paramiko=False)
def set_up_user_key_too_short(sshd):
    use_identity(sshd, generate_other_key(sshd, "rsa", "-b", "1024"))
    override_ssh_config(sshd, "RequiredRSASize 2048")


@register_case(CHANGED_KEY_ERROR)
def set_up_changed_key(sshd):
    write_known_hosts(sshd, "{name} " + read_public_key(generate_other_key(sshd)))


@register_case(CHANGED_KEY_ERROR)
def set_up_changed_key_type_with_accept_new(sshd):
    write_known_hosts(sshd, "{name} " + read_public_key(generate_other_key(sshd, "ecdsa")))
    override_ssh_config(sshd, "StrictHostKeyChecking accept-new")


@register_case(paramiko=False)
def set_up_changed_key_unchecked(sshd):
    write_known_hosts(sshd, "{name} " + read_public_key(generate_other_key(sshd)))
    override_ssh_config(sshd, "StrictHostKeyChecking no")


@register_case(("host-key", "forbid"))
def set_up_unknown_key_strict(sshd):
    write_known_hosts(sshd)
    override_ssh_config(sshd, "StrictHostKeyChecking yes")


@register_case(("host-key", "forbid"), paramiko=False)
def set_up_key_listed_as_another_type(sshd):
    write_known_hosts(sshd, "{name} ssh-rsa " + read_public_key(sshd.host_key_path).split()[1])
    override_ssh_config(sshd, "StrictHostKeyChecking yes")


@register_case()
def set_up_unknown_key_accept_new(sshd):
    override_ssh_config(sshd, "StrictHostKeyChecking accept-new", "UserKnownHostsFile /dev/null")


@register_case()
def set_up_unknown_key_unchecked(sshd):
    override_ssh_config(sshd, "StrictHostKeyChecking no", "UserKnownHostsFile /dev/null")


@register_case(("host-key", "revoked"), paramiko=False)
def set_up_revoked_key(sshd):
    write_known_hosts(sshd, "{name} {key}", "@revoked * {key}")


@register_case(("host-key", "revoked"), paramiko=False)
def set_up_revocation_list(sshd):
    override_ssh_config(sshd, f"RevokedHostKeys {sshd.host_key_path}.pub")


@register_case(paramiko=False)
def set_up_host_certificate(sshd):
    use_host_certificate(sshd, "127.0.0.1")


@register_case(("host-key", "certificate"), paramiko=False)
def set_up_certificate_of_another_host(sshd):
    use_host_certificate(sshd, "elsewhere")
    override_ssh_config(sshd, "StrictHostKeyChecking yes")


@register_case(paramiko=False)
def set_up_user_certificate(sshd):
    use_user_certificate(sshd)


@register_case(LOGIN_ERROR, paramiko=False)
def set_up_expired_user_certificate(sshd):
    use_user_certificate(sshd, "-V", "-2d:-1d")


@register_case()
def set_up_rsa_key_in_pem_format(sshd):
    key = generate_other_key(sshd, "rsa", "-b", "1024", "-m", "PEM")
    use_identity(sshd, key)
    key.with_suffix(".pub").unlink()


@register_case(sshd_options=["PubkeyAcceptedAlgorithms rsa-sha2-256"])
def set_up_server_with_one_rsa_signature_algorithm(sshd):
    use_identity(sshd, generate_other_key(sshd, "rsa", "-b", "1024"))
    override_ssh_config(sshd, "PubkeyAcceptedAlgorithms rsa-sha2-256")


@register_case(LOGIN_ERROR, paramiko=False)
def set_up_rejected_rsa_key_with_sha1_signatures_allowed(sshd):
    use_identity(sshd, generate_other_key(sshd, "rsa", "-b", "1024"))
    sshd.authorized_keys_path.write_text("")
    override_ssh_config(sshd, "PubkeyAcceptedAlgorithms +ssh-rsa")


@register_case()
def set_up_ecdsa_key(sshd):
    use_identity(sshd, generate_other_key(sshd, "ecdsa"))


@register_case()
def set_up_second_key(sshd):
    override_ssh_config(sshd, f"IdentityFile {generate_other_key(sshd)}")


@register_case(sshd_options=["AuthenticationMethods publickey,publickey"])
def set_up_two_keys_required(sshd):
    key = generate_other_key(sshd)
    sshd.authorized_keys_path.write_text(
        f"{read_public_key(key)}\n{read_public_key(sshd.identity_path)}\n"
    )
    override_ssh_config(sshd, f"IdentityFile {key}")


@register_case(LOGIN_ERROR)
def set_up_key_not_authorized(sshd):
    sshd.authorized_keys_path.write_text("")


@register_case(("login", "Too many"), sshd_options=["MaxAuthTries 1"])
def set_up_too_many_keys(sshd):
    override_ssh_config(sshd, f"IdentityFile {generate_other_key(sshd)}")


@register_case(("login", "others can read"))
def set_up_key_readable_by_others(sshd):
    sshd.identity_path.chmod(0o644)


@register_case(LOGIN_ERROR)
def set_up_public_key_authentication_disabled(sshd):
    override_ssh_config(sshd, "PubkeyAuthentication no")


@register_case(paramiko=False)
def set_up_security_key_listed_first(sshd):
    key_type = b"sk-ssh-ed25519@openssh.com"
    blob = b"".join(len(field).to_bytes(4) + field for field in (key_type, bytes(32), b"ssh:"))
    (sshd.directory / "sk.pub").write_bytes(key_type + b" " + b64encode(blob))
    override_ssh_config(sshd, f"IdentityFile {sshd.directory}/sk")


@register_case()
def set_up_include_and_match(sshd):
    included = sshd.ssh_config_path.rename(sshd.directory / "included")
    sshd.ssh_config_path.write_text(
        f'Match exec "test %h != node1"\nPort 1\nMatch all\nInclude {included}\nMatch final all\n'
    )


@register_case(LOGIN_ERROR)
def set_up_match_selects_unknown_user(sshd):
    override_ssh_config(sshd, 'Match exec "test %h = node1"', "User no-such-user")


@register_case(("setup", "bad configuration option"))
def set_up_misspelt_setting(sshd):
    override_ssh_config(sshd, "Hostnmae x")


@register_case(paramiko=False)
def set_up_jump_host(sshd):
    override_ssh_config(sshd, "Host node1", "ProxyJump gate")


@register_case(("reach", "prohibited"), paramiko=False, sshd_options=["AllowTcpForwarding no"])
def set_up_jump_host_with_forwarding_disabled(sshd):
    override_ssh_config(sshd, "Host node1", "ProxyJump gate")


@register_case(paramiko=False)
def set_up_proxy_command(sshd):
    override_ssh_config(
        sshd, "Host node1", f"ProxyCommand ssh -F {sshd.ssh_config_path} -W %h:%p gate"
    )


@register_case(("reach", "no-such-proxy"), paramiko=False)
def set_up_missing_proxy_command(sshd):
    override_ssh_config(sshd, "ProxyCommand no-such-proxy %h")


@register_case()
def set_up_distribution_default_settings(sshd):
    lines = ["GSSAPIAuthentication yes", "SendEnv LANG LC_*", "HashKnownHosts yes"]
    override_ssh_config(
        sshd, *lines, "Ciphers aes256-gcm@openssh.com,aes256-ctr", "MACs hmac-sha2-512"
    )


@register_case(LOGIN_ERROR, paramiko=False, sshd_options=["GSSAPIAuthentication yes"])
def set_up_kerberos_without_a_ticket(sshd):
    override_ssh_config(sshd, "GSSAPIAuthentication yes", "PubkeyAuthentication no")


@register_case(paramiko=False)
def set_up_unsupported_client_cipher(sshd):
    override_ssh_config(sshd, "Ciphers chacha20-poly1305@openssh.com")


@register_case(paramiko=False, sshd_options=["Ciphers chacha20-poly1305@openssh.com"])
def set_up_unsupported_server_cipher(sshd):
    pass


@register_case(
    ("setup", "no matching cipher"), paramiko=False, sshd_options=["Ciphers aes128-gcm@openssh.com"]
)
def set_up_no_common_cipher(sshd):
    override_ssh_config(sshd, "Ciphers aes256-gcm@openssh.com")


@register_case(
    ("setup", "closed for repairs"), sshd_options=["ForceCommand echo closed for repairs; false"]
)
def set_up_forced_command(sshd):
    pass


@register_case(("setup", "refused|failed"), sshd_options=["MaxSessions 0"])
def set_up_no_sessions(sshd):
    pass


@register_case(("reach", "Connection refused"))
def set_up_server_down(sshd):
    sshd.stop()
