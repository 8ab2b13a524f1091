# Loaded before a .t file, so that its `use Test::Nginx::...` finds us, even if the real modules are at hand.
# All of this folder uses only what Debian's minimal perl-base has.
package Prober::StandIns;

use strict;
use warnings;
no strict 'refs';

use Prober::Suite;

my @PACKAGES = qw(
    Test::Nginx::Socket Test::Nginx::Socket::Lua Test::Nginx::Socket::Lua::Stream Test::Nginx::Socket::Lua::Dgram
    Test::Nginx::LWP Test::Nginx::Util Test::Base Test::Base::Filter Test::More
);

for my $package (@PACKAGES) {
    $INC{ join('/', split /::/, $package) . '.pm' } = __FILE__;
    @{"${package}::ISA"} = (__PACKAGE__);
    # Above any version that a suite may ask for.
    ${"${package}::VERSION"} = 99;
    export('Prober::Suite', $package);
}

# What a filter that is a method may ask of its object.
sub Test::Base::Filter::current_block     { $Prober::Block::CURRENT }
sub Test::Base::Filter::current_arguments { $Prober::Block::ARGUMENTS }

# A suite's own module says `use Test::Nginx::Socket -Base`, and then hands on our exports along with its own.
sub import {
    my ($class, @arguments) = @_;
    return if $class eq __PACKAGE__;
    my $caller = caller;
    push @{"${caller}::ISA"}, $class if grep { /^-base$/i } @arguments;
    unshift @Prober::Block::FILTER_CLASSES, $caller if $class eq 'Test::Base::Filter';
    $Prober::Suite::UsesLwp = 1 if $class eq 'Test::Nginx::LWP';
    export($_, $caller) for 'Prober::Suite', lineage($class);
    Prober::Suite::plan(@arguments);
}

# The class comes last, so that its exports win.
sub lineage {
    my ($class) = @_;
    return ((map { lineage($_) } @{"${class}::ISA"}), $class);
}

sub export {
    my ($from, $to) = @_;
    no warnings qw(redefine prototype);
    for (@{"${from}::EXPORT"}) {
        my ($sigil, $name) = /^(\W?)(.*)/;
        my $source = "${from}::$name";
        *{"${to}::$name"} = $sigil eq '$' ? \$$source : $sigil eq '@' ? \@$source : $sigil eq '%' ? \%$source : \&$source;
    }
}

# In a module that says -Base, `sub name {` starts a method that has $self, and `sub name () {` a plain function.
sub load_with_methods {
    my (undef, $name) = @_;
    my ($path) = grep { -f } map { "$_/$name" } grep { !ref } @INC or return;
    open my $file, '<', $path or return;
    my $source = do { local $/; <$file> };
    return unless $source =~ /^\s*use\s+[\w:]+\s+['"]?-Base\b/m;
    $source =~ s/\A\xEF\xBB\xBF//;
    $source =~ s/^(sub\s+\w+\s+\{)/$1 my \$self = shift;/mg;
    $source =~ s/^(sub\s+\w+)\s*\(\s*\)(\s+\{)/$1$2/mg;
    $INC{$name} = $path;
    open my $changed, '<', \$source or return;
    return \qq{#line 1 "$path"\n}, $changed;
}

# `use lib` puts its folders first, so the hook must get back in front each time.
require lib;
{
    no warnings 'redefine';
    my $add_folders = \&lib::import;
    *lib::import = sub { &$add_folders; @INC = (\&load_with_methods, grep { !ref || $_ != \&load_with_methods } @INC) };
}
lib->import;

1;
