//! From a symbol to the name in the source.

use cpp_demangle::DemangleOptions;

use super::Role;

/// What compilers append to the pieces and copies of a function.
const CLONE_MARKS: [&str; 9] =
    ["cold", "part", "isra", "constprop", "lto_priv", "llvm", "localalias", "__uniq", "abi0"];

/// The demangled name, without parameters, hash, symbol version or clone suffix.
pub fn source_name(symbol: &str) -> String {
    let unversioned = symbol.split_once('@').filter(|(name, _)| !name.is_empty() && !name.contains(['/', '.']));
    let symbol = without_clone_suffix(unversioned.map_or(symbol, |(name, _)| name));
    // glibc calls its own functions by hidden aliases.
    let symbol = symbol.strip_prefix("__GI_").unwrap_or(symbol);
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}");
    }
    // cpp_demangle also takes the code of a type, which would turn a C function `f` into `float`.
    let mangled = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    let options = DemangleOptions::new().no_params().no_return_type();
    mangled.and_then(|name| name.demangle_with_options(&options).ok()).unwrap_or_else(|| symbol.to_owned())
}

/// Whether the symbol is the rarely run part of a function, which is entered by a jump that is no call.
pub fn is_cold_part(symbol: &str) -> bool {
    symbol[without_clone_suffix(symbol).len()..].contains(".cold")
}

pub fn role(name: &str) -> Role {
    const THUNKS: [&str; 4] = ["__x86_indirect_thunk", "__x86_return_thunk", "__llvm_retpoline_", "runtime.retpoline"];
    match name.trim_start_matches('_') {
        "setjmp" | "sigsetjmp" => Role::Setjmp,
        "gogo" | "runtime.gogo" | "jump_fcontext" => Role::Switcher,
        _ if THUNKS.iter().any(|prefix| name.starts_with(prefix)) => Role::Thunk,
        _ => Role::Plain,
    }
}

fn without_clone_suffix(symbol: &str) -> &str {
    let (mut rest, mut name) = (symbol, symbol);
    while let Some((head, last)) = rest.rsplit_once('.') {
        if CLONE_MARKS.contains(&last) {
            name = head;
        } else if !last.bytes().all(|byte| byte.is_ascii_digit()) {
            break;
        }
        rest = head;
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_become_source_names() {
        for (symbol, name) in [
            ("f", "f"),
            ("__GI__IO_file_write", "_IO_file_write"),
            ("parse.constprop.0.isra.0.cold", "parse"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("_ZN9OrderBook5matchERK5Order.part.0", "OrderBook::match"),
            ("_ZN3app2db3get17h0123456789abcdefE.llvm.42", "app::db::get"),
            ("main.(*Server).ServeHTTP.func1.2", "main.(*Server).ServeHTTP.func1.2"),
        ] {
            assert_eq!(source_name(symbol), name);
        }
        assert!(is_cold_part("f.cold.3") && !is_cold_part("main.coldStart"));
    }
}
