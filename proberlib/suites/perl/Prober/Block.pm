# One block of a .t file. A preprocessor reads a section as $block->NAME, and changes one with set_value.
package Prober::Block;

use strict;
use warnings;

# Before any of our own variables exists, so that the section cannot see one.
sub evaluate {
    package main;
    no strict;
    no warnings;
    my @values = eval shift;
    die $@ if $@;
    return @values;
}

# A suite adds its filters to this class, or to a subclass of its own.
our @FILTER_CLASSES = ('Test::Base::Filter');
# The block that is being filtered, and what follows `=` in the name of the filter.
our ($CURRENT, $ARGUMENTS);

my $UNJUDGED = qr/^(?:raw_)?response_headers|^stap/;
my $MAX_EXPECTED_BYTES = 1 << 20;

my %FILTERS = (
    eval    => \&evaluate,
    chomp   => sub { map { s/\n\z//r } @_ },
    chop    => sub { map { s/.\z//sr } @_ },
    unchomp => sub { map { "$_\n" } @_ },
    lines   => sub { split /^/, $_[0] },
    array   => sub { [@_] },
    join    => sub { join '', @_ },
    trim    => sub { map { s/\A(?:[ \t]*\n)+//r =~ s/(?<=\n)\s+\z//r } @_ },
    norm    => sub { @_ },
);

# The blocks that follow __DATA__, each with the number of its first line.
sub read_all {
    my ($path) = @_;
    open my $file, '<:raw', $path or die "cannot read $path: $!\n";
    my (@blocks, $in_data, $section);
    local ($_, $., $/) = (undef, undef, "\n");
    while (<$file>) {
        s/\r?\n?\z/\n/;
        if (!$in_data) {
            $in_data = /^__(?:DATA|END)__\b/;
        } elsif (/^===\s*(.*?)\s*$/) {
            push @blocks, bless { line => $., written => [], values => { name => [$1] }, errors => {} };
            undef $section;
        } elsif (@blocks && /^---[ \t]+\(?(\w+)\)?(.*)/) {
            my ($name, $filters, $value) = ($1, split /:(?:\s+|\z)/, $2, 2);
            $section = { name => $name, filters => [split ' ', $filters // ''], text => '' };
            $section->{one_line} = $value =~ s/\s+\z//r if defined $value;
            push @{ $blocks[-1]{written} }, $section;
        } elsif ($section) {
            $section->{text} .= $_;
        }
    }
    return @blocks;
}

sub is_marked {
    my ($self, $name) = @_;
    return scalar grep { $_->{name} eq $name } @{ $self->{written} };
}

# A section that fails is noted and left out. It may be an assertion, which a hunt does not need.
sub run_filters {
    my ($self, $default_filters) = @_;
    return if $self->{filtered}++;
    local $CURRENT = $self;
    # A filter may read a section that comes after its own.
    $self->{values}{ $_->{name} } = [$FILTERS{trim}->($_->{one_line} // $_->{text})] for @{ $self->{written} };
    for my $section (@{ $self->{written} }) {
        my $name = $section->{name};
        my @values = $FILTERS{trim}->($section->{one_line} // $section->{text});
        my @filters = (@{ $default_filters->{''} // [] }, @{ $default_filters->{$name} // [] }, @{ $section->{filters} });
        my $is_done = eval { @values = apply_filter($_, @values) for @filters; 1 };
        $self->{errors}{$name} = "$@" unless $is_done;
        $self->{values}{$name} = $is_done ? \@values : [];
    }
}

sub apply_filter {
    my ($filter, @values) = @_;
    (my $name, local $ARGUMENTS) = split /=/, $filter, 2;
    if (my $function = defined &{"main::$name"} && \&{"main::$name"}) {
        local $_ = join '', @values;
        my $before = $_;
        my @results = $function->(@values);
        # A filter that ends with s/// has changed $_, and returns only a count.
        return @results == 1 && ($results[0] // '') =~ /\A\d*\z/ && ($_ ne $before || $results[0] eq '') ? $_ : @results;
    }
    return $FILTERS{$name}->(@values) if $FILTERS{$name};
    my ($class) = grep { $_->can($name) } @FILTER_CLASSES or die "there is no filter $name\n";
    return $class->$name(@values);
}

sub set_value {
    my ($self, $name, @values) = @_;
    delete $self->{errors}{$name};
    $self->{values}{$name} = \@values;
}

sub take_from {
    my ($self, $other, @names) = @_;
    for my $name (@names) {
        $self->set_value($name, $other->$name);
        $self->{errors}{$name} = $other->{errors}{$name} if $other->{errors}{$name};
    }
}

# Those that a hunt may need.
sub sections {
    my ($self) = @_;
    my %sections = map { $_ => $self->{values}{$_}[0] } grep { !/$UNJUDGED/ } keys %{ $self->{values} };
    delete $sections{response_body} if length($sections{response_body} // '') > $MAX_EXPECTED_BYTES;
    return { map { $_ => $sections{$_} } grep { defined $sections{$_} } keys %sections };
}

sub AUTOLOAD {
    my ($self) = @_;
    my $values = $self->{values}{ our $AUTOLOAD =~ s/.*:://r } or return;
    return wantarray ? @$values : $values->[0];
}

sub DESTROY { }

1;
